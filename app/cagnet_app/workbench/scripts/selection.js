// Selecting a region by hover, click or arrow key.
const HOVER_DELAY_MS = 120;
const regionList = root.querySelector(".regions");
let hoverTimer, lastSelectedButton;

// While another photo loads, the displayed regions are not the state's.
function getEventBox(event) {
  const index = event.target.closest("[data-region]")?.dataset.region;
  return isPhotoDisplayed() ? displayed.boxes[index] : undefined;
}

function selectBox(box, pinned) {
  clearTimeout(hoverTimer);
  updateState((draft) => {
    Object.assign(draft, { selected_box: box, pinned });
    draft.actions.select_match = false;
  });
}

function synchronizeSelection() {
  const selectedIndex = displayed.boxes.findLastIndex((box) => areEqual(box, state.selected_box));
  root.classList.toggle("pinned", state.pinned);
  for (const node of root.querySelectorAll("[data-region]")) {
    const isSelected = Number(node.dataset.region) === selectedIndex;
    node.classList.toggle("selected", isSelected);
    if (node.matches("button")) node.setAttribute("aria-pressed", isSelected && state.pinned);
  }
  const button = regionList.querySelector(".selected");
  if (button && button !== lastSelectedButton) {
    // `scrollIntoView` would also scroll the page.
    const { offsetTop: top, offsetHeight: height } = button;
    regionList.scrollTop = Math.min(top, Math.max(regionList.scrollTop, top + height - regionList.clientHeight));
  }
  lastSelectedButton = button;
}

// Not `pointerover`, which also fires when a panel is replaced or scrolled under a stationary pointer.
let hoveredBox;
root.addEventListener("pointermove", (event) => {
  const box = event.pointerType === "mouse" && !event.buttons ? getEventBox(event) : undefined;
  if (areEqual(box, hoveredBox)) return;
  clearTimeout(hoverTimer);
  hoveredBox = box;
  hoverTimer = setTimeout(() => {
    const isCurrent = isPhotoDisplayed() && displayed.boxes.some((other) => areEqual(other, box));
    const isSelectionPending = state.actions.select_match || state.actions.typed_box !== null;
    if (isCurrent && !state.pinned && !isSelectionPending) selectBox(box, false);
  }, HOVER_DELAY_MS);
});
root.addEventListener("pointerleave", () => clearTimeout(hoverTimer));

root.addEventListener("click", (event) => {
  const box = getEventBox(event);
  if (box) selectBox(box, !(state.pinned && areEqual(box, state.selected_box)));
});

regionList.addEventListener("keydown", (event) => {
  const { target, key } = event;
  const next = { ArrowDown: target.nextElementSibling, ArrowUp: target.previousElementSibling }[key];
  if (!next?.matches("[data-region]")) return;
  event.preventDefault();
  next.focus();
  selectBox(getEventBox({ target: next }) ?? null, true);
});
