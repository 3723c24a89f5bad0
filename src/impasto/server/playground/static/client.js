// Talks to the server. Addresses are relative, so the page works behind a proxy's prefix.

const PATIENCE_MS = 10_000;

// The server said no.
export class ServerError extends Error {
  constructor({ message, param }, status) {
    super(message);
    Object.assign(this, { param, status });
  }
}

// The server said nothing, so what became of the request is not known.
export class NoAnswer extends Error {
  message = "The server did not answer, so the page cannot tell what became of the request.";
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// A seed may be too large for a number, so a long one becomes text.
export const parseJson = (text) => JSON.parse(text.replace(/([{,] ?"seed": ?)(-?\d{16,})/g, '$1"$2"'));

export class Client {
  key = sessionStorage.getItem("key") ?? "";

  constructor(onLocked) {
    this.onLocked = onLocked;
  }

  remember(key) {
    this.key = key;
    sessionStorage.setItem("key", key);
  }

  async call(path, { body, ...options } = {}) {
    const { key } = this;
    const headers = body ? { "Content-Type": "application/json" } : {};
    // A header holds bytes, and a key may be in any script.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await answered(fetch(path, { ...options, headers, body: JSON.stringify(body) }));
    if (response.ok) return response;
    if (response.status === 401 && key === this.key) this.onLocked();
    const { error } = await response.json().catch(() => ({}));
    if (!error && response.status >= 500) throw new NoAnswer(); // a proxy speaks
    throw new ServerError(error ?? { message: `The server answered with status ${response.status}.` }, response.status);
  }

  // For what the server answers at once.
  async json(path, options) {
    return jsonOf(await this.call(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options }));
  }

  async file(path, options) {
    return answered((await this.call(path, options)).blob());
  }

  // As JSON, since a browser's form would change the prompt's line endings.
  async post(path, { fields, files }, signal) {
    const body = { ...fields };
    for (const [name, list] of Object.entries(files)) body[name] = await Promise.all(list.map(dataUrl));
    return this.call(path, { method: "POST", body, signal });
  }
}

export const jsonOf = async (response) => parseJson(await answered(response.text()));

// Server-sent events. EventSource can send neither a body nor a key.
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await answered(reader.read()); !piece.done; piece = await answered(reader.read())) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (/^data: ?\{/.test(line)) yield parseJson(line.slice("data:".length));
  }
}

const answered = (promise) => promise.catch(() => Promise.reject(new NoAnswer()));

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
