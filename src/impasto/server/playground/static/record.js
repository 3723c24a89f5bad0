// Reads the record that --embed-settings and `impasto generate` put in a file, which anyone may have written.

import { parseJson } from "./client.js";
import { endsOf } from "./files.js";

const VERSION = 1;
const FIELD_OF_FLAG = { "control-image": "control_image", video: "video_reference", "mask-video": "mask_video" };

// The file's recipe, or null if it has no record.
export async function recordedRecipe(file) {
  const text = noteIn(new TextDecoder("latin1").decode(await endsOf(file)));
  if (!text) return null;
  if (Number(text.match(/\d+/)) > VERSION)
    throw new Error(`The settings in ${file.name} are of a later release of Impasto.`);
  try {
    return asRecipe(parseJson(text.slice(0, text.indexOf("}}", text.lastIndexOf('"inputs": {')) + 2)));
  } catch {
    throw new Error(`The settings in ${file.name} are damaged.`);
  }
}

// Every format holds it as one run of printable ASCII, but a JPEG's may be in pieces and a WebP's is escaped for XML.
function noteIn(text) {
  const [, tag, note] =
    text.replace(/\xff\xfe..impasto:/gs, "").match(/(<impasto:record>)?(\{"impasto": \d[ -~]*)/) ?? [];
  return tag ? note.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&") : note;
}

function asRecipe({
  model,
  prompt,
  seed,
  generator_device,
  settings,
  asked,
  adapters,
  merged_adapters,
  weights,
  inputs,
}) {
  const fields = { ...asked, model: String(model), prompt, seed };
  for (const side of ["width", "height"]) if (side in asked) fields[side] = settings[side] ?? asked[side]; // as rounded
  fields.lora = adapters.map(({ name, scale }) => ({ name, scale }));
  const files = Object.entries(inputs).map(([flag, checksums]) => [
    FIELD_OF_FLAG[flag] ?? flag,
    checksums.map((_, index) => ({ name: `${flag} ${index + 1}` })),
  ]);
  const unset = [...merged_adapters.map(({ name }) => name), ...Object.keys(weights)];
  return {
    fields,
    files: Object.fromEntries(files),
    model: { all_defaults: { ...settings, generator_device } },
    made: {},
    notes: unset.length ? [`It was made with ${unset.join(", ")}, which only the server's flags can set.`] : [],
  };
}
