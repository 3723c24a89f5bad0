// Makes a clip as a job on the server, and follows it through lost connections and reloads.

import { NoAnswer, ServerError, jsonOf, sleep } from "./client.js";
import { recipeOf } from "./recipe.js";
import { Shelf } from "./shelf.js";

const POLL_MS = 500;
const FINAL_STATUSES = [400, 404, 410, 422]; // after any other, the job may still be there

// Each is {id, request, warning, isDone, isCancelling}.
export const jobs = new Shelf("jobs", 10);

export async function makeVideo(client, request, signal, watch) {
  const response = await client.post("v1/videos", request); // not abortable: without its id, the job could not be stopped
  const job = { id: (await jsonOf(response)).id, request, warning: response.headers.get("X-Warning") };
  jobs.put(job);
  return followVideo(client, job, signal, watch);
}

// The job's clip in a list, which is empty once the server has confirmed a cancellation.
export async function followVideo(client, job, signal, watch) {
  const noteCancellation = () => jobs.put(Object.assign(job, { isCancelling: true }));
  if (signal.aborted) noteCancellation();
  signal.addEventListener("abort", noteCancellation);
  for (; ; await sleep(POLL_MS)) {
    try {
      if (job.isCancelling) return await cancel(client, job);
      const state = await client.json(`v1/videos/${job.id}`);
      if (state.status === "failed") {
        jobs.remove(job.id);
        throw new Error(state.error.message);
      }
      if (state.status === "completed") return [await fetchClip(client, job, state, signal)];
      if (!job.isCancelling)
        watch.progress(state.status === "queued" ? "Queued" : `${state.progress}%`, state.progress / 100);
    } catch (error) {
      const isFinal = FINAL_STATUSES.includes(error.status);
      if (isFinal) jobs.remove(job.id);
      if (error.status === 400) throw new ServerError({ message: "The server has no model for video now." }, 404);
      if (error.status === 404) throw new ServerError({ message: "The job was cancelled elsewhere, or has expired." }, 404);
      if (isFinal || !(error instanceof NoAnswer || error instanceof ServerError)) throw error;
      const trouble = error instanceof NoAnswer ? "the server does not answer" : error.message;
      watch.progress(`${job.isCancelling ? "Not cancelled yet" : "Still asking for the job"}: ${trouble}`);
    }
  }
}

// The clip of a job that was seen to finish, or null if the server does not give it now.
export function earlierClip(client, job) {
  return client
    .json(`v1/videos/${job.id}`)
    .then((state) => fetchClip(client, job, state))
    .catch(() => null);
}

async function fetchClip(client, job, state, signal) {
  const path = `v1/videos/${job.id}/content`;
  const file = await client.file(path, { signal });
  const thumbnail = await client.file(`${path}?variant=thumbnail`, { signal }).catch(() => null);
  jobs.put({ ...job, isDone: true });
  return { file, thumbnail, recipe: recipeOf(job.request, state), warning: job.warning };
}

async function cancel(client, job) {
  await client.json(`v1/videos/${job.id}`, { method: "DELETE" }).catch((error) => {
    if (error.status !== 404) throw error; // an earlier try may have come through
  });
  jobs.remove(job.id);
  return [];
}
