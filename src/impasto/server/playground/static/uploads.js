// A field of input files, which are added and removed singly.

import { button, make, release, setText } from "./dom.js";
import { Field } from "./field.js";
import { KINDS, isOfKind } from "./files.js";

const isMissing = (file) => !(file instanceof File);

export class UploadField extends Field {
  files = [];

  constructor(name, label, kind) {
    const list = make("ul", { id: `${name}-files` });
    super(name, label, make("input", { type: "file", accept: kind.accept }), list);
    Object.assign(this, { kind, list });
    this.control.addEventListener("change", () => {
      const files = [...this.control.files];
      this.control.value = "";
      this.add(files);
    });
    this.box.addEventListener("drop", (event) => {
      event.preventDefault();
      event.stopPropagation(); // anywhere else, a dropped file is a result to restore
      this.add([...event.dataTransfer.files]);
    });
  }

  follow(model) {
    this.model = model;
    this.box.hidden = !(this.name in model.inputs);
    const { least = 0, most = 0 } = model.inputs[this.name] ?? {};
    Object.assign(this, { least, most });
    this.control.multiple = most > 1;
    setText(this.hint, most > 1 ? `This model takes ${least ? `${least} to` : "up to"} ${most}.` : "");
  }

  async add(files) {
    const refusals = [];
    for (const file of files) refusals.push(await this.take(file).catch(() => `${file.name} cannot be read.`));
    this.show(this.files);
    this.announceChange();
    this.complain(refusals.filter(Boolean).join(" "));
  }

  // Adds the file, in the place of a missing one if there is one; or says why not.
  async take(file) {
    const { most_bytes: mostBytes } = this.model;
    if (file.size > mostBytes) return `${file.name} is larger than ${mostBytes / 2 ** 20} MB.`;
    if (!(await isOfKind(file, this.kind))) return `${file.name} is not ${this.kind.words}.`;
    const copy = new File([await file.arrayBuffer()], file.name, { type: file.type }); // the one on disk may change
    const gaps = this.files.filter(isMissing);
    const gap = gaps.find(({ name }) => name === file.name) ?? gaps[0];
    if (!gap && this.files.length >= this.most)
      return `This model takes only ${this.most}, so ${file.name} was not added.`;
    this.files = gap ? this.files.map((each) => (each === gap ? copy : each)) : [...this.files, copy];
    return "";
  }

  show(files) {
    this.files = files;
    release(this.list);
    this.list.append(...files.map((file) => this.row(file)));
  }

  row(file) {
    const remove = () => {
      this.show(this.files.filter((each) => each !== file));
      this.control.focus();
      this.announceChange();
    };
    const name = make("span", { textContent: isMissing(file) ? `${file.name} (missing)` : file.name });
    const row = make("li", {}, name, button("Remove", remove, { ariaLabel: `Remove ${file.name}` }));
    if (this.kind === KINDS.picture && !isMissing(file))
      row.prepend(make("img", { src: URL.createObjectURL(file), alt: "" }));
    return row;
  }

  get missing() {
    return this.files.filter(isMissing).map(({ name }) => name);
  }

  problem() {
    if (this.missing.length) return `Add ${this.missing.join(" and ")} again, or remove what is missing.`;
    if (this.files.length < this.least)
      return `This model needs ${this.least === 1 ? "a file" : `${this.least} files`} here.`;
    if (this.files.length > this.most) return `This model takes only ${this.most}.`;
    return "";
  }
}
