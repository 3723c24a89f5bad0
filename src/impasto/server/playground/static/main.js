// Asks for the key if one is needed, and ties the form to the viewer.

import { Client } from "./client.js";
import { curlCommand } from "./curl.js";
import { byId } from "./dom.js";
import { RequestForm } from "./form.js";
import { generateImages, generateVideo } from "./generate.js";
import { watchReplicas } from "./replicas.js";
import { Viewer } from "./viewer.js";

const RETRY_MS = 2000;

class Playground {
  client = new Client(() => this.lock(true));
  viewer = new Viewer();
  form = null;
  running = null; // the AbortController of the request in flight

  constructor() {
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      this.client.remember(byId("key").value.trim());
      this.open();
    });
    byId("request").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.running) this.generate();
    });
    for (const kind of ["input", "change"]) byId("request").addEventListener(kind, () => this.showCommand());
    byId("cancel").addEventListener("click", () => this.running?.abort());
    byId("copy").addEventListener("click", () => this.copyCommand());
    byId("reuse").addEventListener("click", () => {
      this.form.fill(this.viewer.shown.fields);
      this.form.inputs.prompt.focus();
      this.showCommand();
    });
    document.addEventListener("keydown", (event) => {
      if (event.isComposing || !this.form) return;
      if (event.key === "Escape") this.running?.abort();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("request").requestSubmit();
    });
  }

  lock(locked) {
    byId("unlock").hidden = !locked;
    document.querySelector("main").hidden = locked;
    byId("key-error").textContent = locked && this.client.key ? "The server does not accept that key." : "";
    (locked ? byId("key") : this.form.inputs.prompt).focus();
  }

  async open() {
    const model = await this.client.json("playground/model").catch(() => null);
    if (!model) {
      if (byId("unlock").hidden) setTimeout(() => this.open(), RETRY_MS);
      return;
    }
    this.form ??= new RequestForm(model);
    byId("model").textContent = model.name;
    document.title = `${model.name} · Impasto`;
    this.lock(false);
    this.showCommand();
  }

  async generate() {
    const request = this.form.read();
    const started = performance.now();
    const { signal } = this.setRunning(new AbortController());
    byId("error").textContent = "";
    this.viewer.begin(request.fields.prompt);
    try {
      const run = this.form.model.video ? generateVideo : generateImages;
      const made = await run(this.client, request, signal, this.viewer);
      for (const result of made) this.viewer.add(result, request.fields, (performance.now() - started) / 1000);
    } catch (error) {
      if (!signal.aborted) byId("error").textContent = error.message;
      byId("error").scrollIntoView({ block: "nearest" });
    } finally {
      this.viewer.end(signal.aborted ? "Cancelled" : "Failed");
      this.setRunning(null);
    }
  }

  setRunning(controller) {
    if (document.activeElement === byId("cancel")) byId("generate").focus();
    byId("generate").setAttribute("aria-disabled", Boolean(controller)); // `disabled` would lose the focus
    byId("cancel").disabled = !controller;
    return (this.running = controller);
  }

  showCommand() {
    byId("curl").textContent = curlCommand(this.form.read(), this.form.model, Boolean(this.client.key));
    byId("copy").textContent = "Copy";
  }

  async copyCommand() {
    try {
      await navigator.clipboard.writeText(byId("curl").textContent);
    } catch {
      // There is no navigator.clipboard over plain HTTP, except on localhost.
      getSelection().selectAllChildren(byId("curl"));
      if (!document.execCommand("copy")) return;
    }
    byId("copy").textContent = "Copied";
  }
}

watchReplicas();
new Playground().open();
