// Loading a photo from an example, a file, a drop, the clipboard or the webcam.
// No file type is filtered here: the server identifies a photo by its content.
const fileInput = root.querySelector("input[type=file]");
const webcamDialog = root.querySelector("dialog"), video = webcamDialog.querySelector("video");
const addedBoxesByPhoto = new Map();
let photoRequestCount = 0;

function openPhoto(kind, location) {
  photoRequestCount += 1;
  root.classList.remove("uploading");
  if (location === state.photo.location) return;
  addedBoxesByPhoto.set(state.photo.location, state.added_boxes);
  root.querySelector("[name=query]").value = "";
  updateState((draft) => {
    const added_boxes = addedBoxesByPhoto.get(location) ?? [];
    Object.assign(draft, { photo: { kind, location }, added_boxes, selected_box: null, pinned: false, query: "" });
    draft.actions = { select_match: false, typed_box: null, download: null };
  });
}

async function uploadPhoto(file) {
  if (!file) return;
  const requestNumber = ++photoRequestCount;
  showError("");
  root.classList.add("uploading");
  const { path, message } = await upload(file).catch((error) => error);
  if (requestNumber !== photoRequestCount) return; // another photo was chosen during the upload
  root.classList.remove("uploading");
  if (path) openPhoto("upload", path);
  else showError(`${file.name}: the upload failed (${message})`);
}

addClickHandler("[data-example]", ({ dataset }) => openPhoto("example", dataset.example));
addClickHandler("[data-choose-file]", () => fileInput.click());
fileInput.addEventListener("change", () => {
  uploadPhoto(fileInput.files[0]);
  fileInput.value = "";
});

document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
for (const [type, property] of [["drop", "dataTransfer"], ["paste", "clipboardData"]]) {
  document.addEventListener(type, (event) => {
    const [file] = event[property].files;
    if (file) event.preventDefault();
    uploadPhoto(file);
  });
}

addClickHandler("[data-open-webcam]", async () => {
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { width: 1280, facingMode: "environment" } });
    webcamDialog.showModal();
  } catch (error) {
    showError(`The webcam is not available (${error.message})`);
  }
});
addClickHandler("[data-capture]", () => {
  const canvas = Object.assign(document.createElement("canvas"), { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  canvas.toBlob((blob) => uploadPhoto(blob && new File([blob], "webcam.jpg")), "image/jpeg", 0.92);
});
webcamDialog.addEventListener("close", () => video.srcObject.getTracks().forEach((track) => track.stop()));
