// Paints a mask over a picture: with a mouse, a finger, or the arrow keys and Space.

import { byId, make } from "./dom.js";
import { checksum } from "./files.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Brush {
  canvas = byId("strokes");
  pen = this.canvas.getContext("2d");
  isDown = false;

  // `onDone` gets a list of the mask's file, which is empty if nothing is painted.
  constructor(onDone) {
    this.canvas.addEventListener("pointerdown", (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.point(event, false);
      this.point(event, event.button === 0);
    });
    this.canvas.addEventListener("pointermove", (event) => this.point(event, this.isDown));
    for (const kind of ["pointerup", "pointercancel", "blur"])
      this.canvas.addEventListener(kind, () => (this.isDown = false));
    this.canvas.addEventListener("keydown", (event) => this.press(event));
    byId("brush-clear").addEventListener("click", () =>
      this.pen.clearRect(0, 0, this.canvas.width, this.canvas.height),
    );
    byId("brush-cancel").addEventListener("click", () => byId("brush").close());
    byId("brush-done").addEventListener("click", async () => {
      onDone(await this.masks());
      byId("brush").close();
    });
  }

  async open(picture, mask) {
    // A new element, since Firefox's fails once more after a picture that it could not decode.
    const backdrop = make("img", { id: "backdrop", alt: "The first input image", src: URL.createObjectURL(picture) });
    URL.revokeObjectURL(byId("backdrop").src);
    byId("backdrop").replaceWith(backdrop);
    await backdrop.decode();
    Object.assign(this.canvas, { width: backdrop.naturalWidth, height: backdrop.naturalHeight });
    byId("easel").style.setProperty("--shape", this.canvas.width / this.canvas.height);
    if (mask) this.load(await createImageBitmap(mask));
    byId("erase").checked = false;
    this.moveTo(this.canvas.width / 2, this.canvas.height / 2, false);
    byId("brush").showModal();
  }

  // As the server reads a mask: its transparent part, or if there is none, its white part.
  load(mask) {
    const { width, height } = this.canvas;
    this.pen.drawImage(mask, 0, 0, width, height);
    const image = this.pen.getImageData(0, 0, width, height);
    const { data } = image;
    const hasHole = data.some((value, index) => index % 4 === 3 && value < 128);
    for (let index = 0; index < data.length; index += 4) {
      data[index + 3] = hasHole ? 255 - data[index + 3] : data[index + 1];
      data.fill(255, index, index + 3);
    }
    this.pen.putImageData(image, 0, 0);
  }

  get size() {
    return (byId("brush-size").value / 100) * Math.max(this.canvas.width, this.canvas.height);
  }

  point(event, isDown) {
    if (!event.isPrimary) return;
    const { left, top, width } = this.canvas.getBoundingClientRect();
    const scale = this.canvas.width / width;
    this.moveTo((event.clientX - left) * scale, (event.clientY - top) * scale, isDown);
  }

  press(event) {
    if (event.key !== " " && !(event.key in ARROWS)) return;
    event.preventDefault();
    const [right, down] = ARROWS[event.key] ?? [0, 0];
    const step = (from, way, most) => Math.min(Math.max(from + (way * this.size) / 2, 0), most);
    const isDown = event.key === " " ? !this.isDown : this.isDown;
    this.moveTo(step(this.x, right, this.canvas.width), step(this.y, down, this.canvas.height), isDown);
  }

  moveTo(x, y, isDown) {
    if (isDown) {
      const globalCompositeOperation = byId("erase").checked ? "destination-out" : "source-over";
      Object.assign(this.pen, {
        globalCompositeOperation,
        strokeStyle: "white",
        lineCap: "round",
        lineWidth: this.size,
      });
      this.pen.beginPath();
      this.pen.moveTo(this.x, this.y);
      this.pen.lineTo(x + 0.01, y); // a line of no length may draw no dot
      this.pen.stroke();
    }
    Object.assign(this, { x, y, isDown });
    const { width, height } = this.canvas;
    const percent = (share) => `${100 * share}%`;
    Object.assign(byId("tip").style, {
      left: percent(x / width),
      top: percent(y / height),
      width: percent(this.size / width),
    });
  }

  // White on black, at the picture's size.
  async masks() {
    const { width, height } = this.canvas;
    if (!this.pen.getImageData(0, 0, width, height).data.some((value, index) => index % 4 === 3 && value >= 128))
      return [];
    const sheet = make("canvas", { width, height });
    const pen = sheet.getContext("2d");
    pen.fillRect(0, 0, width, height);
    pen.drawImage(this.canvas, 0, 0);
    const file = await new Promise((resolve) => sheet.toBlob(resolve));
    return [new File([file], `mask-${await checksum(file)}.png`, { type: file.type })];
  }
}
