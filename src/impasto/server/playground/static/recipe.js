// A recipe is a request, with what it takes to repeat it on a server that has changed:
//   fields    what is sent, with `model`
//   files     a list for each file field. A file that the page no longer holds is only {name}
//   model     {video, layers, weights, all_defaults}, as the server described it then
//   made      what the server said of the result: its sides, and a clip's frames and rate

// The fields that need a file in one of some others.
export const NEEDS = {
  strength: ["image", "video_reference"],
  mask: ["image", "video_reference"],
  mask_video: ["video_reference"],
  controlnet_conditioning_scale: ["control_image"],
  control_guidance_start: ["control_image"],
  control_guidance_end: ["control_image"],
  control_mode: ["control_image"],
};

export const imageRoute = ({ files }) => `v1/images/${files.image ? "edits" : "generations"}`;

// The recipe of one of a request's results.
export function recipeOf(request, { seed, size, num_frames, fps }) {
  const [width, height] = size.split("x").map(Number);
  const fields = { ...request.fields, seed, ...(!request.model.video && { n: 1 }) };
  return { ...request, fields, made: { width, height, ...(request.model.video && { num_frames, fps }) } };
}

// The recipe for the model as it is served now, with a caveat for each change that cannot be undone.
export function repeated(recipe, model) {
  const fields = { ...recipe.fields };
  if (!model) return { ...recipe, caveats: [`It was made by ${fields.model}, which this server does not have.`] };
  const caveats = [];
  const { weights, all_defaults: then } = recipe.model;
  if (weights && weights !== model.weights) {
    caveats.push(`${model.name} has other weights now, so the result will differ.`);
  }

  const names = Object.keys({ ...model.all_defaults, ...then });
  const changed = names.filter((name) => !isSame(then[name], model.all_defaults[name]));
  if (changed.includes("width") || changed.includes("height")) changed.push("width", "height");
  for (const name of changed.filter((name) => !(name in fields) && applies(name, recipe.files))) {
    const value = recipe.made[name] ?? then[name] ?? null;
    if (value === null) caveats.push(`The server has a default for ${name} now, so the result may differ.`);
    else fields[name] = value;
  }
  return { ...recipe, fields, caveats };
}

const isSame = (one, other) => JSON.stringify(one ?? null) === JSON.stringify(other ?? null);

// Whether a setting has the input without which the server would refuse it.
export const applies = (name, files) => !Object.hasOwn(NEEDS, name) || NEEDS[name].some((field) => field in files);
