// The stage, the progress under it, and the gallery. Results live in this tab only.

import { byId, make } from "./dom.js";

const GALLERY_SIZE = 100;

export class Viewer {
  items = [];
  shown = null;
  previewUrl = null;

  begin(prompt) {
    this.display(make("p", { textContent: "Working…" }), prompt, "Waiting for the first step");
    byId("progress").removeAttribute("value");
    byId("progress").hidden = false;
    byId("stage").scrollIntoView({ block: "nearest" });
  }

  progress(share, words) {
    byId("progress").value = share;
    if (!this.shown) byId("status").textContent = words;
  }

  preview(file) {
    if (this.shown) return; // the user is looking at an earlier result
    URL.revokeObjectURL(this.previewUrl);
    this.previewUrl = URL.createObjectURL(file);
    byId("stage").replaceChildren(make("img", { src: this.previewUrl, alt: "Preview" }));
  }

  end(outcome) {
    byId("progress").hidden = true;
    if (this.shown) return;
    byId("status").textContent = outcome;
    if (!byId("stage").querySelector("img")) byId("stage").replaceChildren();
  }

  add({ file, thumbnail, seed, size }, fields, seconds) {
    const url = URL.createObjectURL(file);
    const item = { url, size, seconds, video: Boolean(thumbnail), fields: { seed, ...fields } };
    item.thumbnailUrl = thumbnail ? URL.createObjectURL(thumbnail) : url;
    item.button = make("button", { type: "button", title: fields.prompt, onclick: () => this.show(item) });
    item.button.append(make("img", { src: item.thumbnailUrl, alt: fields.prompt || "Result" }));
    byId("gallery").prepend(item.button);
    this.items.unshift(item);
    for (const old of this.items.splice(GALLERY_SIZE)) {
      old.button.remove();
      for (const each of [old.url, old.thumbnailUrl]) URL.revokeObjectURL(each);
    }
    this.show(item);
  }

  show(item) {
    const { url: src, fields, video } = item;
    const media = video
      ? make("video", { src, controls: true, loop: true, muted: true, playsInline: true, autoplay: true })
      : make("img", { src, alt: fields.prompt });
    const facts = [item.size.replace("x", " × "), `seed ${fields.seed}`, `${item.seconds.toFixed(1)} s`];
    this.display(media, fields.prompt, facts.join(" · "), item);
    Object.assign(byId("download"), { href: src, download: `impasto-${fields.seed}.${video ? "mp4" : "png"}` });
  }

  display(content, title, status, item = null) {
    this.shown = item;
    byId("stage").replaceChildren(content);
    byId("title").textContent = title;
    byId("status").textContent = status;
    byId("reuse").hidden = byId("download").hidden = !item;
    for (const each of this.items) each.button.setAttribute("aria-pressed", each === item);
  }
}
