// The page's one state (`PageState` in state.py), and the requests that render it.
// Gradio provides `element`, `props`, `trigger`, `upload` and `watch`.
const root = element.querySelector("#workbench");
const errorMessage = root.querySelector(".error-message");
const panelHtml = {};
let state, revision = 0, isRequestPending = false;
let displayed = null; // the last accepted response

const areEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);
const isPhotoDisplayed = () => areEqual(state.photo, displayed.state.photo);
const createIntervention = () => ({ neighbours: null, dropped: [], coefficients: {} });

// An intervention's neighbour ids and coefficients are valid for one photo, model and region only.
function haveEqualScope(...states) {
  return areEqual(...states.map(({ photo, settings, selected_box }) => [photo, settings.system, selected_box]));
}

function showError(text) {
  errorMessage.textContent = text;
  errorMessage.hidden = !text;
}

// Every change goes through here. At most one request is pending, and the next carries the latest state.
function updateState(mutate) {
  const previous = state;
  mutate((state = structuredClone(previous)));
  if (areEqual(state, previous)) return;
  if (!haveEqualScope(state, previous)) state.intervention = createIntervention();
  revision += 1;
  synchronizeElements();
  if (!isRequestPending) sendRequest();
}

function sendRequest() {
  isRequestPending = true;
  root.setAttribute("aria-busy", true);
  trigger("state_change", { revision, state, include_photo: !isPhotoDisplayed() });
}

function handleResponse(response) {
  if (response.revision !== revision) return sendRequest(); // stale: the state has changed since
  isRequestPending = false;
  root.setAttribute("aria-busy", false);
  if (response.error) showError(response.error);
  else applyResponse(response);
  state = displayed.state;
  synchronizeElements();
}

function applyResponse(response) {
  displayed = response;
  if (response.photo) {
    element.querySelector("#photo-style").textContent = `#workbench :is(.photo, .crop > i) {
      background-image: url(${response.photo.url}); --aspect-ratio: ${response.photo.aspect_ratio} }`;
  }
  for (const [name, html] of Object.entries(response.panels)) {
    if (html !== panelHtml[name]) replacePanel(root.querySelector(`[data-panel="${name}"]`), html);
    panelHtml[name] = html;
  }
  if (response.download) {
    const { url, name } = response.download;
    Object.assign(document.createElement("a"), { href: url, download: name }).click();
  }
}

function replacePanel(panel, html) {
  const listFocusable = () => [...panel.querySelectorAll("input, button")];
  const focusIndex = listFocusable().indexOf(document.activeElement);
  panel.innerHTML = html;
  listFocusable()[focusIndex]?.focus({ preventScroll: true });
}

function synchronizeElements() {
  root.classList.toggle("loading", !isPhotoDisplayed());
  synchronizeSelection();
  synchronizeControls();
}

watch("value", () => handleResponse(JSON.parse(props.value)));
window.addEventListener("cagnet-request-failed", () => {
  handleResponse({ revision, error: "The request failed, so the last change was undone. Try again." });
});
// An error stays until the visitor's next click or key press.
for (const type of ["pointerdown", "keydown"]) root.addEventListener(type, () => showError(""));
queueMicrotask(() => handleResponse(JSON.parse(props.value))); // after the other scripts have run
