// Runs one request at a time, and says of its end only what the server said.

import { NoAnswer } from "./client.js";
import { byId, setText } from "./dom.js";
import { makePictures } from "./pictures.js";
import { earlierClip, followVideo, jobs, makeVideo } from "./videos.js";

export class Runner {
  running = null; // the AbortController of the request in flight

  constructor(client, form, viewer) {
    Object.assign(this, { client, form, viewer });
    byId("cancel").addEventListener("click", () => this.cancel());
  }

  generate() {
    if (this.running) return;
    this.form.complainOfAll();
    const { faulty } = this.form;
    if (faulty) return this.form.reveal(faulty);
    const request = this.form.read();
    const make = request.model.video ? makeVideo : makePictures;
    this.run(request, (signal) => make(this.client, request, signal, this.viewer), performance.now());
  }

  // Takes up the video jobs that this browser began before the page was loaded.
  async resume() {
    await Promise.all([this.resumeUnfinished(), this.showFinished()]);
  }

  async resumeUnfinished() {
    for (const job of jobs.items.filter((job) => !job.isDone)) {
      await this.run(job.request, (signal) => followVideo(this.client, job, signal, this.viewer));
    }
  }

  async showFinished() {
    for (const job of jobs.items.filter((job) => job.isDone)) {
      const clip = await earlierClip(this.client, job);
      if (clip) await this.viewer.add([clip]);
    }
    if (!this.running && !this.viewer.shown) this.viewer.end("");
  }

  cancel() {
    if (!this.running) return;
    this.viewer.progress("Cancelling…");
    this.running.abort();
  }

  // A job that is taken up after a reload has no `started`.
  async run(request, make, started) {
    this.setRunning(new AbortController());
    this.forgetOutcome();
    this.viewer.begin(request.fields.prompt);
    try {
      const results = await make(this.running.signal);
      await this.viewer.add(results);
      if (results.length) this.viewer.show(results[0]);
      const time = started ? ` in ${((performance.now() - started) / 1000).toFixed(1)} s` : "";
      this.viewer.end(results.length ? `Done${time}` : "Cancelled");
    } catch (error) {
      const isAskedForKey = error.status === 401;
      this.viewer.end(isAskedForKey ? "" : outcomeOf(error));
      if (!isAskedForKey && !this.form.blame(error)) setText(byId("error"), this.form.inOwnWords(error.message));
    } finally {
      this.setRunning(null);
    }
  }

  forgetOutcome() {
    setText(byId("error"), "");
    if (!this.running) setText(byId("status"), "");
  }

  setRunning(controller) {
    this.running = controller;
    if (document.activeElement === byId("cancel")) byId("generate").focus();
    byId("generate").ariaDisabled = Boolean(controller); // `disabled` would lose the focus
    byId("cancel").disabled = !controller;
  }
}

function outcomeOf(error) {
  if (error instanceof NoAnswer) return "No answer";
  if (error.status === 404 || error.status === 410) return "Gone from the server";
  return error.status < 500 || error.status === 503 ? "Refused" : "Failed";
}
