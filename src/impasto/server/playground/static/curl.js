// A recipe as a command for a POSIX shell. The key is named, never shown.

import { imageRoute } from "./recipe.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// curl reads ; and , in a file's name unless it is quoted again, and takes "-" for its standard input.
const upload = ({ field, name }) => `-F ${quoted(`${field}=@"./${name}"`)}`;

// Not -F, which would read a file for a prompt that starts with @ or <.
const text = ([name, value]) =>
  `--form-string ${quoted(`${name}=${typeof value === "object" ? JSON.stringify(value) : value}`)}`;

// The command, and the files that it reads, each as {field, name, file}.
export function curlCommand(recipe, needsKey) {
  const { video, layers } = recipe.model;
  const fields = video ? recipe.fields : { ...recipe.fields, response_format: "file" };
  const unique = uniqueNames();
  const inputs = Object.entries(recipe.files).flatMap(([field, files]) =>
    files.map((file) => ({ field, file, name: unique(savable(file.name)) })),
  );
  const isArchive = (fields.layers ?? layers) > 1 || fields.n > 1;
  const output = unique(`result.${video ? "mp4" : isArchive ? "zip" : "png"}`);
  const address = new URL(video ? "v1/videos/sync" : imageRoute(recipe), document.baseURI).href;
  const lines = [`curl --fail-with-body ${quoted(address)} -o ${output}`];
  if (needsKey) lines.push('-H "Authorization: Bearer $IMPASTO_API_KEY"');

  const json = JSON.stringify(fields);
  if (recipe.files.image || (video && inputs.length)) {
    lines.push(
      ...inputs.map(upload),
      ...Object.entries(fields)
        .filter(([, value]) => value !== null)
        .map(text),
    );
  } else if (inputs.length) {
    // The route for generations takes no form, and a control picture is too long for an argument.
    const [{ field, name }] = inputs;
    const start = quoted(`${json.slice(0, -1)},"${field}":"`);
    lines.unshift(`{ printf %s ${start}; base64 < ${quoted(`./${name}`)} | tr -d '\\n'; printf '"}'; } |`);
    lines.push("-H 'Content-Type: application/json' -d @-");
  } else {
    lines.push(`-H 'Content-Type: application/json' -d ${quoted(json)}`);
  }
  return { command: lines.join(" \\\n  "), inputs };
}

// A name that a browser saves as it is. It would change these characters, and the command would not find the file.
const savable = (name) => name.replace(/["%*/:<>?\\|\p{C}]|\s{2,}|[^\S ]|^[\s.~]|[\s.~]$/gu, "_");

// Two pasted pictures have one name, and a folder cannot hold both under it.
function uniqueNames() {
  const taken = new Set();
  return (wanted) => {
    let name = wanted;
    for (let number = 2; taken.has(name); number++) name = `${number}-${wanted}`;
    taken.add(name);
    return name;
  };
}
