// Runs one request. `watch` hears of progress and previews; the result is a list of {file, thumbnail, seed, size}.

const POLL_MS = 300;

export const imageRoute = (request) => `v1/images/${request.pictures.length ? "edits" : "generations"}`;

export async function generateImages(client, request, signal, watch) {
  const body = { ...(await withFiles(request, "image")), stream: true, partial_images: 3, progress: true };
  const made = [];
  for await (const event of client.events(imageRoute(request), { method: "POST", body, signal })) {
    if (event.error || event.type === "error") throw new Error((event.error ?? event).message);
    if (event.type.endsWith(".progress")) watch.progress(event.step / event.steps, `Step ${event.step} of ${event.steps}`);
    if (event.type.endsWith(".partial_image") && !event.layer) watch.preview(picture(event));
    if (event.type.endsWith(".completed")) made.push({ file: picture(event), seed: event.seed, size: event.size });
  }
  if (!made.length) throw new Error("The connection ended before the picture came.");
  return made;
}

export async function generateVideo(client, request, signal, watch) {
  // Not abortable: without its id, the job could not be stopped.
  let job = await client.json("v1/videos", { method: "POST", body: await withFiles(request, "input_reference") });
  const path = `v1/videos/${job.id}`;
  try {
    while (job.status !== "completed") {
      if (job.status === "failed") throw new Error(job.error.message);
      if (job.progress) watch.progress(job.progress / 100, `${job.progress}%`);
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      job = await client.json(path, { signal });
    }
    const download = async (variant) => (await client.call(`${path}/content?variant=${variant}`, { signal })).blob();
    return [{ file: await download("video"), thumbnail: await download("thumbnail"), seed: job.seed, size: job.size }];
  } finally {
    if (signal.aborted) await client.call(path, { method: "DELETE" });
  }
}

function picture(event) {
  const text = atob(event.b64_json);
  return new Blob([new Uint8Array(text.length).map((_, index) => text.charCodeAt(index))], { type: "image/png" });
}

// As JSON, since a browser's form would change the prompt's line endings.
async function withFiles({ fields, pictures, mask }, name) {
  return {
    ...fields,
    ...(pictures.length && { [name]: await Promise.all(pictures.map(dataUrl)) }),
    ...(mask && { mask: await dataUrl(mask) }),
  };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
