// The request's adapters: a row for each, with its name and its scale.

import { button, make } from "./dom.js";
import { Field } from "./field.js";
import { numberProblem } from "./settings.js";

export class AdaptersField extends Field {
  constructor() {
    const rows = make("ul", { id: "adapters" });
    super("lora", "Adapters", make("select"), rows);
    this.rows = rows;
    this.control.addEventListener("change", () => {
      if (this.control.value) this.add({ name: this.control.value, scale: 1 });
      this.control.value = "";
      this.announceChange();
    });
  }

  follow(model) {
    this.box.hidden = !model.adapters.length && !this.value;
    if (model === this.model) return;
    this.model = model;
    this.control.replaceChildren(
      new Option("Add an adapter…", ""),
      ...model.adapters.map((name) => new Option(name, name)),
    );
  }

  add({ name, scale }) {
    const remove = () => {
      row.remove();
      this.control.focus();
      this.announceChange();
    };
    const row = make(
      "li",
      {},
      make("span", { textContent: name }),
      make("input", { value: scale, ariaLabel: `Scale of ${name}`, title: "Scale", autocomplete: "off" }),
      button("Remove", remove, { ariaLabel: `Remove ${name}` }),
    );
    this.rows.append(row);
  }

  get typed() {
    return [...this.rows.children].map(({ children: [name, scale] }) => ({
      name: name.textContent,
      scale: scale.value,
    }));
  }

  get value() {
    return this.typed.length ? this.typed.map(({ name, scale }) => ({ name, scale: Number(scale) })) : undefined;
  }

  restore(adapters = []) {
    this.rows.replaceChildren();
    for (const adapter of adapters) this.add(adapter);
  }

  problem() {
    const most = this.model.most_adapters;
    if (this.typed.length > most) return `A request may have at most ${most} adapters.`;
    const problems = this.typed.map(({ name, scale }) =>
      numberProblem(`The scale of ${name}`, scale, { least: -100, most: 100 }),
    );
    return problems.find(Boolean) ?? "";
  }
}
