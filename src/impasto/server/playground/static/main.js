// Asks for the key if one is needed, follows the server's models, and ties the form to the results.

import { Client, sleep } from "./client.js";
import { CommandPanel } from "./command.js";
import { byId, setText } from "./dom.js";
import { RequestForm } from "./form.js";
import { repeated } from "./recipe.js";
import { recordedRecipe } from "./record.js";
import { watchReplicas } from "./replicas.js";
import { Runner } from "./runner.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 2000;

class Playground {
  models = [];
  isLocked = false; // the server has refused the key that the page has
  client = new Client(() => this.lock());
  form = new RequestForm(() => this.noteEdit());
  viewer = new Viewer((result) => this.noteShown(result));
  runner = new Runner(this.client, this.form, this.viewer);
  panel = new CommandPanel();

  constructor() {
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      this.client.remember(byId("key").value.trim());
      this.isLocked = false;
      this.refresh();
    });
    byId("key").addEventListener("input", () => setText(byId("key-error"), ""));
    byId("request").addEventListener("submit", (event) => {
      event.preventDefault();
      this.runner.generate();
    });
    byId("model").addEventListener("change", () => {
      this.choose(this.named(byId("model").value));
      this.noteEdit();
    });
    byId("subject").addEventListener("change", () => this.showCommand());
    byId("reuse").addEventListener("click", () => this.restore(this.viewer.shown.recipe));
    this.listenForKeys();
    this.listenForFiles();
  }

  get isInUse() {
    return !byId("main").hidden && !byId("brush").open;
  }

  listenForKeys() {
    document.addEventListener("keydown", (event) => {
      if (event.isComposing || !this.isInUse) return;
      if (event.key === "Escape") this.runner.cancel();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.runner.generate();
    });
  }

  listenForFiles() {
    byId("open").addEventListener("click", () => byId("result-file").click());
    byId("result-file").addEventListener("change", ({ target }) => {
      this.open([...target.files]);
      target.value = "";
    });
    document.addEventListener("dragover", (event) => event.preventDefault());
    document.addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      if (this.isInUse) this.open([...event.dataTransfer.files]);
    });
    document.addEventListener("paste", (event) => {
      const field = this.form.uploads.find((each) => each.isOffered);
      if (!event.clipboardData.files.length || !this.isInUse || !field) return;
      event.preventDefault();
      field.add([...event.clipboardData.files]);
      field.box.scrollIntoView({ block: "nearest" });
    });
  }

  lock() {
    if (this.isLocked) return; // a job's polling is refused too, again and again
    this.isLocked = true;
    setText(byId("key-error"), this.client.key ? "The server does not accept that key." : "");
    byId("brush").close();
    byId("main").hidden = true;
    byId("unlock").hidden = false;
    byId("key").focus();
  }

  async watchModels() {
    for (; ; await sleep(POLL_MS)) {
      if (!this.isLocked && !(document.hidden && this.form.model)) await this.refresh();
    }
  }

  async refresh() {
    const answer = await this.client.json("playground/models").catch(() => null); // the header says what is wrong
    if (!answer?.models.length) return;
    const before = this.form.model;
    const isListed = answer.models.some(({ name }) => name === before?.name);
    if (before && !isListed && !answer.complete) return;
    if (JSON.stringify(answer.models) !== JSON.stringify(this.models)) this.adopt(answer.models);
    if (byId("main").hidden) {
      byId("unlock").hidden = true;
      byId("main").hidden = false;
      this.showCommand();
      this.form.field("prompt").control.focus();
    }
    if (!before) this.runner.resume();
  }

  adopt(models) {
    const before = this.form.model;
    this.models = models;
    byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name)));
    byId("model").disabled = models.length < 2;
    const model = this.named(before?.name) ?? models[0];
    this.choose(model);
    if (before && before.name !== model.name) {
      this.notify([`The server no longer has ${before.name}. The form is now for ${model.name}.`]);
    } else if (before && JSON.stringify(before.all_defaults) !== JSON.stringify(model.all_defaults)) {
      this.notify(["The server's defaults have changed. The fields that you left alone follow them."]);
    }
  }

  named(name) {
    return this.models.find((model) => model.name === name);
  }

  choose(model) {
    byId("model").value = model.name;
    document.title = `${model.name} · Impasto`;
    this.form.choose(model);
    this.showCommand();
  }

  // Restores the settings of a dropped or chosen result.
  async open(files) {
    const [file] = files;
    try {
      if (files.length !== 1) throw new Error("Settings come from one result at a time.");
      const recipe = (await this.viewer.recipeOf(file)) ?? (await recordedRecipe(file));
      if (recipe) return this.restore(recipe, `The settings of ${file.name}`);
      throw new Error(
        `${file.name} holds no settings, and was not downloaded from this page in this browser.` +
          " To use it as an input, drop it on the input's field.",
      );
    } catch (error) {
      this.notify([error.message]);
      byId("notice").scrollIntoView({ block: "nearest" });
    }
  }

  restore(original, subject = "The settings") {
    const model = this.named(original.fields.model);
    const recipe = repeated(original, model);
    if (model) this.choose(model);
    const lacks = this.form.fill(recipe);
    this.noteEdit();
    const outcome = model ? "restored" : `copied into the form for ${this.form.model.name}`;
    this.notify([`${subject} are ${outcome}.`, ...recipe.caveats, ...(recipe.notes ?? []), ...lacks]);
    this.form.field("prompt").control.focus({ preventScroll: true });
    byId("notice").scrollIntoView({ block: "nearest" });
  }

  notify(sentences) {
    setText(byId("notice"), sentences.join(" "));
  }

  noteEdit() {
    this.notify([]);
    this.runner.forgetOutcome();
    this.showCommand();
  }

  noteShown(result) {
    setText(byId("warning"), this.form.inOwnWords(result?.warning ?? ""));
    byId("subject").value = result ? "result" : "form";
    byId("subject").disabled = !result;
    this.showCommand();
  }

  showCommand() {
    const needsKey = Boolean(this.client.key);
    if (byId("subject").value === "result") {
      const { recipe: original } = this.viewer.shown;
      const recipe = repeated(original, this.named(original.fields.model));
      this.panel.show(recipe, needsKey, recipe.caveats);
    } else if (this.form.faulty) {
      this.panel.show(null, needsKey, [`The form is not ready: see ${this.form.faulty.label}.`]);
    } else {
      const recipe = this.form.read();
      const isRandom = !("seed" in recipe.fields) && this.form.model.defaults.seed === null;
      this.panel.show(recipe, needsKey, isRandom ? ["With no seed, each run makes another result."] : []);
    }
  }
}

watchReplicas();
new Playground().watchModels();
