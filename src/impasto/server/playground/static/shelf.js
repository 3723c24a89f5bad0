// A short list that the browser keeps beyond a reload. Each item has an `id`. Of a file, only the name is kept.

const withoutFiles = (_, value) => (value instanceof File ? { name: value.name } : value);

export class Shelf {
  constructor(name, size) {
    this.key = `impasto ${location.pathname} ${name}`; // a proxy may offer several servers on one origin
    this.size = size;
  }

  // The oldest comes first.
  get items() {
    return JSON.parse(localStorage.getItem(this.key)) ?? [];
  }

  put(item) {
    this.save([...this.without(item.id), item].slice(-this.size));
  }

  remove(id) {
    this.save(this.without(id));
  }

  without(id) {
    return this.items.filter((item) => item.id !== id);
  }

  save(items) {
    try {
      localStorage.setItem(this.key, JSON.stringify(items, withoutFiles));
    } catch {
      if (items.length) this.save(items.slice(1)); // the storage is full
    }
  }
}
