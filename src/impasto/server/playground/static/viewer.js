// The stage, the progress and the gallery. A result is {file, recipe}, and may have a thumbnail, a layer and a warning.

import { button, byId, make, release, setText } from "./dom.js";
import { checksum } from "./files.js";
import { Shelf } from "./shelf.js";

const GALLERY_SIZE = 100;
const INVITATION = "What you make appears here. Drop an earlier result to restore its settings.";

export class Viewer {
  results = [];
  shown = null;
  // A download stays byte for byte the server's file, which may be signed. So the browser keeps its recipe.
  downloads = new Shelf("downloads", 200);

  constructor(onShow) {
    this.onShow = onShow;
    byId("download").addEventListener("click", () =>
      this.downloads.put({ id: this.shown.id, recipe: this.shown.recipe }),
    );
  }

  begin(prompt) {
    this.display(null, make("p", { textContent: "Working…" }), prompt);
    this.progress("Waiting for the first step");
    byId("progress").hidden = false;
    byId("stage").scrollIntoView({ block: "nearest" });
  }

  progress(words, share) {
    setText(byId("status"), words);
    if (share) byId("progress").value = share;
    else byId("progress").removeAttribute("value");
  }

  preview(file) {
    if (this.shown) return; // the user is looking at an earlier result
    release(byId("stage"));
    byId("stage").append(make("img", { src: URL.createObjectURL(file), alt: "Preview" }));
  }

  end(outcome) {
    byId("progress").hidden = true;
    setText(byId("status"), outcome);
    if (this.shown) return;
    if (this.results.length) this.show(this.results[0]);
    else this.display(null, make("p", { textContent: INVITATION }), "");
  }

  // Puts one request's results at the gallery's start.
  async add(results) {
    for (const result of results) result.id = await checksum(result.file);
    for (const result of results) {
      const { model, fields } = result.recipe;
      const picture = model.video ? result.thumbnail : result.file;
      const title = `${fields.prompt} (seed ${fields.seed})`;
      result.button = button("", () => this.show(result), { title });
      result.button.append(make("img", { alt: title, ...(picture && { src: URL.createObjectURL(picture) }) }));
    }
    byId("gallery").prepend(...results.map((result) => result.button));
    this.results.unshift(...results);
    for (const old of this.results.splice(GALLERY_SIZE)) {
      release(old.button);
      old.button.remove();
    }
  }

  show(result) {
    const { fields, made, model } = result.recipe;
    const src = URL.createObjectURL(result.file);
    const media = model.video
      ? make("video", { src, controls: true, loop: true, muted: true, playsInline: true, autoplay: true })
      : make("img", { src, alt: fields.prompt });
    const layer = result.layer === undefined ? [] : [`layer ${result.layer + 1}`];
    const facts = [`${made.width} × ${made.height}`, `seed ${fields.seed}`, ...layer, fields.model];
    this.display(result, media, fields.prompt, facts.join(" · "));
    const name = ["impasto", fields.seed, ...layer].join("-").replace(" ", "-");
    Object.assign(byId("download"), { href: src, download: `${name}.${model.video ? "mp4" : "png"}` });
  }

  display(result, content, title, facts = "") {
    this.shown = result;
    release(byId("stage"));
    byId("stage").append(content);
    setText(byId("title"), title);
    setText(byId("facts"), facts);
    byId("reuse").hidden = byId("download").hidden = !result;
    for (const each of this.results) each.button.ariaPressed = each === result;
    this.onShow(result);
  }

  // The recipe of a file that is in the gallery or was downloaded from it, or else undefined.
  async recipeOf(file) {
    const id = await checksum(file);
    return [...this.results, ...this.downloads.items.reverse()].find((each) => each.id === id)?.recipe;
  }
}
