// The image that the user chooses, and its patches in a run.

import { byId, element } from "./dom.js";

const MAX_SIDE = 448; // a model that keeps an image's size would give a photo thousands of columns
const input = byId("image");
const patches = byId("patches");
let readsImages = false;
let positions = [];

/** A chosen image stays in sight, so that it can be removed even if the model has changed. */
export function offerImage(isRead = readsImages) {
  readsImages = isRead;
  byId("image-field").hidden = !(readsImages || input.files.length);
  byId("remove-image").hidden = !input.files.length;
}

export async function readPhoto() {
  const [file] = input.files;
  if (!file) return null;
  const bitmap = await createImageBitmap(file).catch(() =>
    Promise.reject(new Error("That file is no image that this browser can read.")),
  );
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(element("canvas"), { width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return { url: canvas.toDataURL(), shape: width / height };
}

/** `place` is where the server put the photo. Of several grids, the last is the whole image. */
export function showPatches(photo, place) {
  const [height, width] = place?.grids.at(-1) ?? [0, 0];
  positions = height ? place.positions.slice(-height * width) : [];
  byId("picture").hidden = !positions.length;
  patches.replaceChildren(...positions.map(() => element("div")));
  if (!positions.length) return;
  patches.style.backgroundImage = `url(${photo.url})`;
  for (const [name, value] of Object.entries({ height, width, shape: photo.shape })) {
    patches.style.setProperty(`--${name}`, value);
  }
  byId("patch-layer").textContent = "the layer that you point at";
}

/** `row` is the map's row for one layer. */
export function labelPatches(row, chosenPosition, { isTinted }) {
  byId("patch-layer").textContent = `layer ${row.cells[0].textContent}`;
  positions.forEach((position, index) => {
    const [patch, box] = [patches.children[index], row.cells[position + 1]];
    const tint = isTinted && box && getComputedStyle(box).backgroundColor;
    patch.replaceChildren(element("span", box?.textContent));
    patch.style.background = tint ? `color-mix(in oklab, ${tint} 60%, transparent)` : "";
    patch.classList.toggle("chosen", position === chosenPosition);
  });
}

export const positionOfPatch = (patch) => positions[[...patches.children].indexOf(patch)];

input.addEventListener("change", () => offerImage());
byId("remove-image").addEventListener("click", () => {
  input.value = "";
  offerImage();
  (readsImages ? input : byId("prompt")).focus();
});
