// The request's form, shaped to the model.

import { byId, make } from "./dom.js";

const SIDES = ["width", "height"];

export class RequestForm {
  inputs = byId("request").elements;

  constructor(model) {
    this.model = model;
    for (const name of Object.keys(model.defaults)) {
      this.inputs[name].closest("label").hidden = false;
      if (this.inputs[name].type === "number") this.inputs[name].placeholder = model.defaults[name] ?? "auto";
    }
    for (const name of SIDES) Object.assign(this.inputs[name], { min: model.least_side, step: model.size_multiple });
    byId("hint").textContent = model.hint;
    byId("cfg-hint").hidden = !("true_cfg_scale" in model.defaults) || model.defaults.negative_prompt !== null;
    this.fill({ prompt: model.example });
    if (model.most_pictures) this.offerUploads();
  }

  // Input pictures choose the size, so where there may be some, no size is filled in.
  preset(name) {
    return (SIDES.includes(name) && this.model.most_pictures ? null : this.model.defaults[name]) ?? "";
  }

  get names() {
    return ["prompt", ...Object.keys(this.model.defaults), "seed"];
  }

  fill(fields) {
    for (const name of this.names) this.inputs[name].value = fields[name] ?? this.preset(name);
  }

  // Only what differs from the model's defaults is sent.
  read() {
    const fields = { prompt: this.inputs.prompt.value };
    for (const name of this.names) {
      const { value, type } = this.inputs[name];
      if (value === String(this.preset(name)) || (type === "number" && !value)) continue;
      const isNumber = type === "number" || (name === "seed" && Number.isSafeInteger(Number(value)));
      fields[name] = isNumber ? Number(value) : value;
    }
    return { fields, pictures: [...byId("pictures").files], mask: byId("mask").files[0] };
  }

  offerUploads() {
    const { least_pictures: least, most_pictures: most, takes_mask: takesMask } = this.model;
    const count = least === most ? most : least ? `${least} to ${most}` : `up to ${most}`;
    byId("picture-hint").textContent = `This model takes ${count}. Choose, drop or paste.`;
    byId("uploads").hidden = false;
    byId("mask").closest("label").hidden = !takesMask;
    Object.assign(byId("pictures"), { multiple: most > 1, required: least > 0 });
    byId("uploads").addEventListener("change", () => this.showUploads());
    byId("clear").addEventListener("click", () => {
      byId("mask").value = "";
      this.setPictures([]);
      byId("pictures").focus();
    });
    const take = (event) => {
      const files = [...(event.clipboardData ?? event.dataTransfer).files];
      if (!files.length || event.target === byId("mask")) return;
      event.preventDefault();
      this.setPictures([...byId("pictures").files, ...files].slice(-most));
    };
    document.addEventListener("paste", take);
    document.addEventListener("drop", take);
    document.addEventListener("dragover", (event) => event.preventDefault());
    this.showUploads();
  }

  setPictures(files) {
    const list = new DataTransfer();
    for (const file of files) list.items.add(file);
    byId("pictures").files = list.files;
    byId("pictures").dispatchEvent(new Event("change", { bubbles: true }));
  }

  showUploads() {
    const { pictures, mask } = this.read();
    for (const image of byId("inputs").children) URL.revokeObjectURL(image.src);
    byId("inputs").replaceChildren(...pictures.map((file) => make("img", { src: URL.createObjectURL(file), alt: file.name })));
    byId("clear").hidden = !pictures.length && !mask;
    const follows = pictures.length || this.model.least_pictures;
    for (const name of SIDES) this.inputs[name].placeholder = (follows ? null : this.model.defaults[name]) ?? "auto";
  }
}
