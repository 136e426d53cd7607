// Drawing a box by dragging on the photo.
const MIN_DRAG_PIXELS = 8;
const stage = root.querySelector('[data-panel="stage"]');
let drag = null;

// The dragged rectangle as x0, y0, x1, y1, in fractions of the photo's size.
function computeDragBox(event) {
  const { left, top, width, height } = stage.querySelector(".photo").getBoundingClientRect();
  const normalize = (values, start, size) =>
    values.map((value) => Math.min(1, Math.max(0, (value - start) / size))).sort((a, b) => a - b);
  const [x0, x1] = normalize([drag.x, event.clientX], left, width);
  const [y0, y1] = normalize([drag.y, event.clientY], top, height);
  return [x0, y0, x1, y1];
}

function endDrag() {
  drag?.outline?.remove();
  drag = null;
}

stage.addEventListener("pointerdown", (event) => {
  endDrag();
  if (event.target.closest(".photo") && event.isPrimary && event.button === 0 && isPhotoDisplayed()) {
    drag = { x: event.clientX, y: event.clientY };
  }
});

stage.addEventListener("pointermove", (event) => {
  if (!event.buttons) endDrag();
  if (!drag) return;
  if (!drag.outline) {
    if (Math.hypot(event.clientX - drag.x, event.clientY - drag.y) < MIN_DRAG_PIXELS) return;
    drag.outline = Object.assign(document.createElement("div"), { className: "box drag-outline" });
    stage.setPointerCapture(event.pointerId); // the click that ends the drag then targets no region
  }
  const [x0, y0, x1, y1] = computeDragBox(event);
  drag.outline.style.inset = [y0, 1 - x1, 1 - y1, x0].map((fraction) => `${100 * fraction}%`).join(" ");
  stage.querySelector(".photo").append(drag.outline);
});

stage.addEventListener("pointerup", (event) => {
  if (drag?.outline && isPhotoDisplayed()) {
    const { width, height } = stage.querySelector(".photo").dataset;
    const box = computeDragBox(event).map((fraction, index) => Math.round(100 * fraction * (index % 2 ? height : width)) / 100);
    updateState((draft) => {
      draft.added_boxes.push({ box, source: "drawn" });
      Object.assign(draft, { selected_box: box, pinned: true });
    });
  }
  endDrag();
});
stage.addEventListener("pointercancel", endDrag);
