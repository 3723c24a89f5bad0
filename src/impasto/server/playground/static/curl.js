// A request as a command for a POSIX shell. The key is named, never shown.

import { imageRoute } from "./generate.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// curl reads ; and , in a file's name unless it is quoted again, and takes "-" for its standard input.
const upload = (name, file) => `-F ${quoted(`${name}=@"./${file.name.replace(/["\\]/g, "\\$&")}"`)}`;

export function curlCommand(request, { video, layers }, needsKey) {
  const address = new URL(video ? "v1/videos/sync" : imageRoute(request), document.baseURI).href;
  const fields = video ? request.fields : { ...request.fields, response_format: "file" };
  const lines = [`curl --fail-with-body ${quoted(address)} -o result.${video ? "mp4" : layers > 1 ? "zip" : "png"}`];
  if (needsKey) lines.push('-H "Authorization: Bearer $IMPASTO_API_KEY"');
  if (request.pictures.length) {
    lines.push(...request.pictures.map((file) => upload(video ? "input_reference" : "image", file)));
    if (request.mask) lines.push(upload("mask", request.mask));
    // Not -F, which would read a file for a prompt that starts with @ or <.
    lines.push(...Object.entries(fields).map(([name, value]) => `--form-string ${quoted(`${name}=${value}`)}`));
  } else {
    lines.push(`-H 'Content-Type: application/json' -d ${quoted(JSON.stringify(fields))}`);
  }
  return lines.join(" \\\n  ");
}
