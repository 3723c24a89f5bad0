// The fields that hold one setting each. A blank one leaves its setting to the model, and `value` is then undefined.

import { parseJson } from "./client.js";
import { make, setText } from "./dom.js";
import { Field } from "./field.js";

class Setting extends Field {
  isTouched = false; // if not, it follows the model's default

  // `byInput` says that an input file chooses this setting, unless the user does.
  follow(model, byInput) {
    this.model = model;
    this.box.hidden = !(this.name in model.defaults);
    this.preset = byInput ? undefined : model.presets[this.name];
    this.showDefault(byInput ? null : model.defaults[this.name]);
    if (!this.isTouched) this.value = this.preset;
  }

  showDefault(value) {
    this.control.placeholder = value ?? "auto";
  }

  restore(value) {
    this.value = value;
    this.isTouched = value !== this.preset;
  }

  get value() {
    return this.control.value || undefined;
  }

  set value(value) {
    this.control.value = value ?? "";
  }
}

export class PromptField extends Setting {
  constructor() {
    super("prompt", "Prompt", make("textarea", { rows: 3, dir: "auto", placeholder: "Describe what to make" }));
  }

  follow(model, byInput) {
    this.isNeeded = model.takes_prompt && !byInput;
    setText(this.hint, model.hint);
    this.preset = model.example;
    if (!this.isTouched) this.value = this.preset;
  }

  problem() {
    return this.isNeeded && !this.value?.trim() ? "Describe what to make." : "";
  }
}

export class NegativePromptField extends Setting {
  constructor() {
    super("negative_prompt", "Negative prompt", make("textarea", { rows: 1, dir: "auto" }));
  }

  showDefault(value) {
    this.control.placeholder = (!this.preset && value?.trim()) || "What to avoid";
  }

  // Where the model has one by default, an empty one is a value.
  get value() {
    return this.control.value || (this.preset === undefined ? undefined : "");
  }

  set value(value) {
    this.control.value = value ?? this.preset ?? "";
  }
}

export class SamplerField extends Setting {
  constructor() {
    super("sample_solver", "Sampler", make("select"));
    this.control.addEventListener("change", () => this.announceChange()); // not every way to choose sends "input"
  }

  showDefault(value) {
    const chosen = this.value;
    this.control.replaceChildren(new Option(value ?? "default", ""));
    for (const name of this.model.samplers) this.control.add(new Option(name));
    this.value = chosen;
  }

  get value() {
    return super.value;
  }

  set value(name) {
    const isListed = !name || [...this.control.options].some((option) => option.value === name);
    if (!isListed) this.control.add(new Option(name)); // another spelling, or one for the server to refuse
    super.value = name;
  }
}

// Plain text, since a browser's number field drops the characters that it dislikes.
export class NumberField extends Setting {
  constructor(name, label, rule) {
    // A phone's keypad for decimals may have a comma and no point.
    super(name, label, make("input", { inputMode: rule.isWhole ? "numeric" : "text", autocomplete: "off" }));
    this.rule = rule;
  }

  get value() {
    const text = this.control.value.trim();
    if (!text) return undefined;
    return Math.abs(text) <= Number.MAX_SAFE_INTEGER ? Number(text) : text;
  }

  set value(value) {
    super.value = value;
  }

  // Whether no further typing could make a number of it.
  get hasTypo() {
    return /[^\d\s.e-]/.test(this.control.value);
  }

  problem() {
    const most = this.model.limits[this.name] ?? this.rule.most;
    return this.value === undefined ? "" : numberProblem(this.label, this.control.value, { ...this.rule, most });
  }
}

export class SideField extends NumberField {
  follow(model, byInput) {
    this.rule = { isWhole: true, least: model.least_side };
    super.follow(model, byInput);
    const only = model.only_side;
    const isOdd = only && typeof this.value === "number" && this.value !== only;
    setText(this.hint, isOdd ? `This model knows ${only}x${only} only.` : "");
  }

  problem() {
    const step = this.model.size_multiple;
    const lower = this.value - (this.value % step);
    const offGrid = `${this.label} must be a multiple of ${step}, such as ${lower} or ${lower + step}.`;
    return super.problem() || (this.value % step ? offGrid : "");
  }
}

export class SeedField extends NumberField {
  constructor() {
    super("seed", "Seed", { isWhole: true });
  }

  showDefault(value) {
    this.control.placeholder = value ?? "random";
  }
}

export function numberProblem(label, text, { isWhole, least, above, most }) {
  if (isWhole && !/^\s*-?\d+\s*$/.test(text)) return `${label} must be a whole number.`;
  if (!/^\s*-?(\d+\.?\d*|\.\d+)(e-?\d+)?\s*$/.test(text))
    return `${label} must be a number, with a point for decimals, as in 0.5.`;
  if (Number(text) < least) return `${label} must be at least ${least}.`;
  if (Number(text) <= above) return `${label} must be above ${above}.`;
  if (Number(text) > most) return `${label} must be at most ${most}.`;
  return "";
}

// The model's settings that have no field of their own.
export class OtherField extends Field {
  constructor(reserved) {
    super(
      "other",
      "Other settings, as JSON",
      make("textarea", { rows: 1, spellcheck: false, placeholder: '{"flow_shift": 3}' }),
    );
    this.reserved = reserved;
  }

  // Null if the text is no object.
  get value() {
    try {
      const value = parseJson(this.control.value.trim() || "{}");
      return typeof value === "object" && !Array.isArray(value) ? value : null;
    } catch {
      return null;
    }
  }

  set value(settings) {
    this.control.value = Object.keys(settings).length ? JSON.stringify(settings) : "";
  }

  problem() {
    if (!this.value) return `Other settings must be a JSON object, such as ${this.control.placeholder}.`;
    const taken = Object.keys(this.value).find(this.reserved);
    return taken ? `The page sets ${taken} itself, so leave it out here.` : "";
  }
}
