// Form controls, buttons and tabs. A control's `name` is the path of its value in the state.
const getValue = (path) => path.split(".").reduce((parent, key) => parent?.[key], state);

function setValue(draft, path, value) {
  const keys = path.split("."), lastKey = keys.pop();
  keys.reduce((parent, key) => (parent[key] ??= {}), draft)[lastKey] = value;
}

function synchronizeControls() {
  for (const control of root.querySelectorAll("[name]")) {
    const value = getValue(control.name);
    if (control.name === "intervention.dropped") control.checked = !value.includes(Number(control.value));
    else if (control.type === "checkbox") control.checked = value.includes(control.value);
    else if (control.type === "radio") control.checked = value === control.value;
    // Typed text is never overwritten. It is marked while the state does not hold it.
    else if (control.type === "text") control.classList.toggle("unapplied", value !== null && value !== control.value);
    else control.value = value ?? control.dataset.default;
    if (control.type === "range") control.nextElementSibling.value = Number(control.value).toFixed(control.step < 1 ? 2 : 0);
  }
}

function readControl(control) {
  if (control.name === "intervention.dropped") {
    const id = Number(control.value), others = state.intervention.dropped.filter((other) => other !== id);
    return control.checked ? others : [...others, id];
  }
  if (control.type === "checkbox") return [...root.querySelectorAll(`[name="${control.name}"]:checked`)].map(({ value }) => value);
  if (control.type !== "range") return control.value;
  // A what-if slider shows the trained value rounded, so at that position it is omitted from the state.
  const { value, dataset } = control;
  return dataset.default && Number(value) === Number(dataset.default) ? undefined : Number(value);
}

function applyControl(control) {
  const isIntervention = control.name.startsWith("intervention.");
  if (isIntervention && !haveEqualScope(state, displayed.state)) return synchronizeControls();
  updateState((draft) => {
    setValue(draft, control.name, readControl(control));
    if (isIntervention) draft.pinned = true;
    if (control.name === "query") draft.actions.select_match = true;
  });
}

root.addEventListener("input", ({ target }) => {
  // A text field applies on Enter, or when it is cleared.
  const isIncomplete = target.type === "text" && (target.value || target.name === "actions.typed_box");
  if (target.name && !isIncomplete) applyControl(target);
});
root.addEventListener("keydown", ({ target, key, isComposing }) => {
  if (key === "Enter" && target.type === "text" && !isComposing) applyControl(target);
});

function addClickHandler(selector, handle) {
  root.addEventListener("click", (event) => {
    const target = event.target.closest(selector);
    if (target) handle(target);
  });
}

addClickHandler("[data-download]", ({ dataset }) => updateState((draft) => (draft.actions.download = dataset.download)));
addClickHandler("[data-remove-boxes]", () => updateState((draft) => (draft.added_boxes = [])));
addClickHandler("[data-reset-intervention]", () => updateState((draft) => (draft.intervention = createIntervention())));
addClickHandler("[role=tab]", (selectedTab) => {
  for (const tab of root.querySelectorAll("[role=tab]")) {
    tab.setAttribute("aria-selected", tab === selectedTab);
    root.querySelector(`#${tab.getAttribute("aria-controls")}`).hidden = tab !== selectedTab;
  }
});
