// One labelled control of the form, with its hint and its error beside it.

import { make, setText } from "./dom.js";

export class Field {
  constructor(name, label, control, ...more) {
    Object.assign(this, { name, label, control });
    Object.assign(control, { name, id: name });
    control.setAttribute("aria-describedby", `${name}-error ${name}-hint`);
    this.error = make("p", { id: `${name}-error`, className: "error", role: "alert" });
    this.hint = make("p", { id: `${name}-hint`, className: "hint" });
    const caption = make("label", { htmlFor: name, textContent: label });
    this.box = make("div", { className: "field" }, caption, control, ...more, this.error, this.hint);
  }

  get isOffered() {
    return !this.box.hidden;
  }

  // What is wrong with the value, in words; or "".
  problem() {
    return "";
  }

  complain(words) {
    setText(this.error, words);
    this.control.ariaInvalid = Boolean(words);
  }

  // The form listens for this, as it does for typing.
  announceChange() {
    this.box.dispatchEvent(new Event("input", { bubbles: true }));
  }
}
