// The request's form, shaped to the model. What it shows is what is sent.

import { AdaptersField } from "./adapters.js";
import { Brush } from "./brush.js";
import { button, byId, setText } from "./dom.js";
import { KINDS } from "./files.js";
import { NEEDS, applies } from "./recipe.js";
import {
  NegativePromptField,
  NumberField,
  OtherField,
  PromptField,
  SamplerField,
  SeedField,
  SideField,
} from "./settings.js";
import { UploadField } from "./uploads.js";

const COUNT = { isWhole: true, least: 1 };
const SCALE = { least: 0, most: 1000 };
const SHARE = { least: 0, most: 1 };
const FOR_ANY_MODEL = ["prompt", "seed", "n"];
const SET_BY_THE_PAGE = ["model", "size", "stream", "partial_images", "progress", "response_format", "output_format"];
const FIELD_OF_PARAM = {
  size: "width",
  video: "video_reference",
  control: "control_image",
  num_outputs_per_prompt: "n",
};
// The settings that an input chooses, or in the prompt's case can do without.
const CHOSEN_BY = {
  image: ["prompt", "width", "height"],
  last_image: ["prompt", "width", "height"],
  control_image: ["prompt", "width", "height", "guidance_scale"],
  video_reference: ["prompt", "width", "height", "num_frames", "fps"],
};

export class RequestForm {
  prompts = [new PromptField(), new NegativePromptField()];
  uploads = [
    new UploadField("image", "Input images", KINDS.picture),
    new UploadField("last_image", "Last frame", KINDS.picture),
    new UploadField("reference_images", "Reference images", KINDS.picture),
    new UploadField("video_reference", "Input video", KINDS.video),
    new UploadField("mask", "Mask", KINDS.picture),
    new UploadField("mask_video", "Mask for each frame", KINDS.video),
    new UploadField("audio", "Sound", KINDS.sound),
    new UploadField("control_image", "Control picture", KINDS.picture),
  ];
  numbers = [
    new SideField("width", "Width", COUNT),
    new SideField("height", "Height", COUNT),
    new NumberField("num_frames", "Frames", COUNT),
    new NumberField("fps", "Frames a second", { least: 1, most: 240 }),
    new NumberField("num_inference_steps", "Steps", COUNT),
    new NumberField("guidance_scale", "Guidance", SCALE),
    new NumberField("true_cfg_scale", "Guidance (CFG)", SCALE),
    new NumberField("n", "Count", COUNT),
    new SeedField(),
    new SamplerField(),
    new NumberField("strength", "Strength", { above: 0, most: 1 }),
    new NumberField("controlnet_conditioning_scale", "Control scale", { least: 0, most: 100 }),
    new NumberField("control_mode", "Control mode", { isWhole: true, least: 0 }),
    new NumberField("control_guidance_start", "Control start", SHARE),
    new NumberField("control_guidance_end", "Control end", SHARE),
  ];
  adapters = new AdaptersField();
  other = new OtherField((name) => SET_BY_THE_PAGE.includes(name) || this.field(name)?.isOffered);
  settings = [...this.prompts, ...this.numbers, this.adapters];
  all = [...this.prompts, ...this.uploads, ...this.numbers, this.adapters, this.other];
  typedFor = new Map(); // by a model's name, what the user had typed when they chose another
  paintedOn = new WeakMap(); // the picture of each painted mask

  constructor(onEdit) {
    const boxes = (fields) => fields.map((field) => field.box);
    byId("prompts").append(...boxes(this.prompts));
    byId("numbers").append(...boxes(this.numbers));
    byId("uploads").append(...boxes(this.uploads));
    byId("extras").append(...boxes([this.adapters, this.other]));
    this.field("strength").hint.textContent = "How much of an input is redrawn, up to 1.";
    this.offerBrush();
    for (const field of this.all) {
      field.box.addEventListener("input", () => {
        field.isTouched = true;
        this.follow(this.model);
        // The rest waits for Generate. A message that came as the focus left would move what is being clicked.
        if (field.hasTypo) field.complain(field.problem());
        onEdit();
      });
    }
  }

  field(name) {
    return this.all.find((field) => field.name === name);
  }

  offerBrush() {
    const [image, mask] = [this.field("image"), this.field("mask")];
    const brush = new Brush((files) => {
      for (const file of files) this.paintedOn.set(file, image.files[0]);
      mask.show(files);
      mask.announceChange();
    });
    const paint = () => {
      if (!(image.files[0] instanceof File)) return mask.complain("Add an input image first, to paint on.");
      const trouble = "This browser cannot show the image or the mask, so choose a mask's file instead.";
      mask.complain("");
      brush
        .open(
          image.files[0],
          mask.files.find((file) => file instanceof File),
        )
        .catch(() => mask.complain(trouble));
    };
    mask.control.after(button("Paint a mask", paint, { id: "paint" }));
  }

  noteStrayMask() {
    const mask = this.field("mask");
    const picture = this.paintedOn.get(mask.files[0]);
    const isStray = picture && picture !== this.field("image").files[0];
    setText(mask.hint, isStray ? `This mask was painted on another picture: ${picture.name}.` : "");
  }

  // The prompt, the seed, the count and the files go along. Each model keeps the rest for itself.
  choose(model) {
    if (!this.model || model.name === this.model.name) return this.follow(model);
    const own = this.settings.filter((field) => field !== this.adapters && !FOR_ANY_MODEL.includes(field.name));
    this.typedFor.set(this.model.name, {
      values: own.filter((field) => field.isTouched).map((field) => [field, field.value]),
      adapters: this.adapters.typed,
      other: this.other.control.value,
    });
    const { values = [], adapters = [], other = "" } = this.typedFor.get(model.name) ?? {};
    for (const field of own) field.isTouched = false;
    this.adapters.restore(adapters);
    this.other.control.value = other;
    this.follow(model);
    for (const [field, value] of values) field.restore(value);
    this.follow(model);
  }

  // Shapes the form to the model and the inputs. The user's values stay.
  follow(model) {
    this.model = model;
    for (const field of this.uploads) field.follow(model);
    this.noteStrayMask();
    const given = this.uploads.filter((field) => field.isOffered && (field.files.length || field.least));
    const chosen = given.flatMap((field) => CHOSEN_BY[field.name] ?? []);
    for (const field of this.settings) field.follow(model, chosen.includes(field.name));
    byId("paint").hidden = !model.takes_mask;
    const needsAsking = model.defaults.true_cfg_scale > 1 && model.defaults.negative_prompt === null;
    setText(this.field("true_cfg_scale").hint, needsAsking ? "Off until you give this or a negative prompt." : "");
    // A message lasts while the page can see its cause. Any edit may have mended what the server refused.
    for (const field of this.all) if (field.error.textContent) field.complain(this.problemOf(field));
  }

  // The form as a recipe.
  read() {
    const offered = (fields) => fields.filter((field) => field.isOffered);
    const values = offered(this.settings)
      .map(({ name, value }) => [name, value])
      .filter(([, value]) => value !== undefined);
    const files = offered(this.uploads)
      .map(({ name, files }) => [name, files])
      .filter(([, files]) => files.length);
    const { name, video, layers, weights, all_defaults } = this.model;
    return {
      fields: { model: name, prompt: "", ...Object.fromEntries(values), ...this.other.value },
      files: Object.fromEntries(files),
      model: { video, layers, weights, all_defaults },
    };
  }

  // Takes a recipe's values, and returns a note on each input that it cannot bring back.
  fill({ fields, files }) {
    const { model: _, ...rest } = { ...(!this.model.video && { n: 1 }), ...fields };
    for (const field of this.uploads) field.show(files[field.name] ?? []);
    this.follow(this.model);
    for (const field of this.settings) {
      const fits = field.isOffered || field === this.adapters;
      field.restore(fits ? rest[field.name] : undefined);
      if (fits) delete rest[field.name];
    }
    // An empty negative prompt turns some models' guidance on, and a blank field would not say so.
    if (fields.negative_prompt === "" && this.field("negative_prompt").value === undefined) {
      rest.extra_params = { ...rest.extra_params, negative_prompt: "" };
    }
    this.other.value = rest;
    this.follow(this.model);
    this.complainOfAll();
    return this.uploads.flatMap((field) => {
      if (field.files.length && !field.isOffered) return `${field.label}: this model takes none.`;
      return field.missing.length ? `${field.label}: ${field.missing.join(" and ")} must be added again.` : [];
    });
  }

  problemOf(field) {
    if (!field.isOffered) return "";
    const { fields, files } = this.read();
    const isGiven = field.name in fields || field.name in files;
    if (field.problem() || !isGiven || applies(field.name, files)) return field.problem();
    const inputs = NEEDS[field.name].map((name) => this.field(name)).filter((input) => input.isOffered);
    return inputs.length ? `${field.label} needs a file under ${inputs.map(({ label }) => label).join(" or ")}.` : "";
  }

  get faulty() {
    return this.all.find((field) => this.problemOf(field));
  }

  complainOfAll() {
    for (const field of this.all) field.complain(this.problemOf(field));
  }

  // Puts a refusal beside its field. Returns false if it has none.
  blame({ param, message }) {
    const own = this.field(FIELD_OF_PARAM[param] ?? param);
    const field = own?.isOffered ? own : param in (this.other.value ?? {}) && this.other;
    if (!field) return false;
    field.complain(field === this.other ? message : this.inOwnWords(message)); // JSON takes the server's names
    this.reveal(field);
    return true;
  }

  // The server's words, with the form's labels for its names of settings.
  inOwnWords(message) {
    const labelled = (name) => (this.field(name)?.isOffered ? this.field(name).label : name);
    return message.replace(/^\w+|\b[a-z]+(_[a-z]+)+\b/g, labelled);
  }

  reveal(field) {
    field.control.focus({ preventScroll: true });
    field.box.scrollIntoView({ block: "center" });
  }
}
