// What a file is, by its bytes. Its name and type may say anything.

const END_BYTES = 4 * 2 ** 20;
const TIFF = /^(II[*+]\0|MM\0[*+])/;
const FILM = /^(....(ftyp|moov|mdat|wide|free|skip)|\x1aE\xdf\xa3|RIFF....AVI )/s;
const ANIMATION = /^(GIF8|RIFF....WEBP)/s;

export const KINDS = {
  picture: {
    accept: "image/*",
    words: "a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF picture",
    signs: [/^(\x89PNG|\xff\xd8|BM|....ftyp)/s, TIFF, ANIMATION],
  },
  video: {
    accept: "video/*,.mkv,.gif,.webp",
    words: "an MP4, MOV, WebM, MKV, AVI, GIF or WebP video",
    signs: [FILM, ANIMATION],
  },
  sound: {
    accept: "audio/*,video/*",
    words: "a recording, such as a WAV, MP3, FLAC, Ogg or M4A file",
    signs: [/^(RIFF....WAVE|RF64|ID3|\xff[\xe0-\xfd]|fLaC|OggS|FORM)/s, FILM],
  },
};

export async function isOfKind(file, kind) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 16).arrayBuffer()));
  if (!kind.signs.some((sign) => sign.test(start))) return false;
  if (kind !== KINDS.picture || TIFF.test(start)) return true; // the server decodes more of these than a browser does
  return createImageBitmap(file).then(
    (bitmap) => (bitmap.close(), true),
    () => false,
  );
}

// The file less the middle of a large one.
export async function endsOf(file) {
  const end = file.slice(Math.max(END_BYTES, file.size - END_BYTES));
  return new Uint8Array(await new Blob([file.slice(0, END_BYTES), end]).arrayBuffer());
}

// FNV-1a, since there is no crypto.subtle over plain HTTP.
export async function checksum(file) {
  const hash = (await endsOf(file)).reduce((hash, byte) => Math.imul(hash ^ byte, 0x01000193), 0x811c9dc5);
  return (hash >>> 0).toString(36) + file.size.toString(36);
}
