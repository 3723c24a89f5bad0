// Makes pictures, in one stream. `watch` hears of the progress and the previews.

import { NoAnswer, ServerError, eventsOf } from "./client.js";
import { imageRoute, recipeOf } from "./recipe.js";

export async function makePictures(client, request, signal, watch) {
  try {
    return await stream(client, request, signal, watch);
  } catch (error) {
    if (!signal.aborted) throw error;
    await client.json("health/live"); // closing the stream stops the work only if the server can be reached
    return [];
  }
}

async function stream(client, request, signal, watch) {
  const fields = { ...request.fields, stream: true, partial_images: 3, progress: true };
  const response = await client.post(imageRoute(request), { fields, files: request.files }, signal);
  const warning = response.headers.get("X-Warning");
  const results = [];
  for await (const event of eventsOf(response)) {
    if (event.error || event.type === "error") throw new ServerError(event.error ?? event);
    if (event.type.endsWith(".progress"))
      watch.progress(`Step ${event.step} of ${event.steps}`, event.step / event.steps);
    if (event.type.endsWith(".partial_image") && !event.layer && !event.image_index) watch.preview(picture(event));
    if (event.type.endsWith(".completed")) {
      results.push({ file: picture(event), recipe: recipeOf(request, event), layer: event.layer, warning });
    }
  }
  if (!results.length) throw new NoAnswer();
  return results;
}

function picture(event) {
  const text = atob(event.b64_json);
  return new Blob([new Uint8Array(text.length).map((_, index) => text.charCodeAt(index))], { type: "image/png" });
}
