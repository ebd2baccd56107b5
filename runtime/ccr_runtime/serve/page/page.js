import { get, post } from "./api.js";

const PREVIEW_SIDE = 1280;
const $ = (selector, within = document) => within.querySelector(selector);

const edits = new Map(); // domain -> its edit, as in a recipe
const panels = new Map(); // domain -> a function that brings its panel up to date
const blobUrls = new Map();
let photo = null; // { file, id, facts }
let latestFile = null;
let face = "largest";
let shownMap = null;
let rendering = false;
let stale = false;

const recipe = () => JSON.stringify({ version: 1, face, edits: Object.fromEntries(edits) });

function reporting(action) {
  return async (...values) => {
    $("#error").textContent = "";
    try {
      await action(...values);
    } catch (error) {
      $("#status").textContent = "";
      $("#error").textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
    }
  };
}

function urlFor(slot, blob) {
  URL.revokeObjectURL(blobUrls.get(slot));
  blobUrls.set(slot, URL.createObjectURL(blob));
  return blobUrls.get(slot);
}

function preview(of, text) {
  return post("edit", of, { recipe: text, max_side: PREVIEW_SIDE, format: of.facts.has_alpha ? "png" : "jpeg" });
}

const openPhoto = reporting(async (file) => {
  latestFile = file;
  $("#status").textContent = "Looking for faces…";
  const facts = await (await post("faces", { file })).json();
  const opened = { file, id: facts.photo_id, facts };
  const original = await (await preview(opened, "{}")).blob();
  if (file !== latestFile) return;
  photo = opened;
  face = "largest";
  $("#before").src = urlFor("before", original);
  $("#after").src = urlFor("after", original);
  $("#stage").style.setProperty("--ratio", facts.width / facts.height);
  $("#empty").hidden = true;
  $("#stage").hidden = $("#compare").hidden = $("#controls").disabled = false;
  listFaces(facts);
  await update();
});

function listFaces({ faces, width, height }) {
  $("#face-row").hidden = $("#boxes").hidden = faces.length < 2;
  const choices = faces.map(({ number }) => new Option(`${number} from the left`, number));
  $("#face").replaceChildren(new Option("The largest", "largest"), new Option("All", "all"), ...choices);
  $("#boxes").replaceChildren(...faces.map(({ number, box: [left, top, right, bottom] }) => {
    const button = document.createElement("button");
    button.append(Object.assign(document.createElement("span"), { textContent: number }));
    button.ariaLabel = `Face ${number}`;
    button.tabIndex = -1; // the list does the same by keyboard, in one stop
    const [x, y] = [100 / width, 100 / height];
    Object.assign(button.style, {
      left: `${left * x}%`, top: `${top * y}%`, width: `${(right - left) * x}%`, height: `${(bottom - top) * y}%`,
    });
    button.onclick = () => chooseFace(number);
    return button;
  }));
}

function chooseFace(choice) {
  face = Number(choice) || choice;
  update();
}

// One request at a time: a dragged slider skips the positions that the server had no time for.
const update = reporting(async () => {
  if (!edits.has(shownMap)) shownMap = null;
  for (const refresh of panels.values()) refresh();
  $("#face").value = face;
  photo.facts.faces.forEach(({ number, largest }, index) => {
    $("#boxes").children[index].ariaPressed = face === "all" || face === number || (face === "largest" && largest);
  });
  stale = true;
  if (rendering) return;
  rendering = $("#viewer").ariaBusy = true;
  try {
    while (stale) {
      stale = false;
      await render(photo, recipe(), shownMap);
    }
  } finally {
    rendering = $("#viewer").ariaBusy = false;
  }
});

async function render(of, text, domain) {
  const start = performance.now();
  const response = await preview(of, text);
  const picture = await response.blob();
  const elapsed = performance.now() - start;
  const map = domain && await (await post("attention", of, { recipe: text, domain, max_side: 512 })).blob();
  if (of !== photo) return;
  $("#after").src = urlFor("after", picture);
  await $("#after").decode().catch(() => {}); // it fails only when another photo has taken its place
  $("#map").hidden = !map;
  if (map) $("#map").style.maskImage = `url(${urlFor("map", map)})`;
  const editing = Number(/edit;dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1]);
  $("#status").textContent = `${elapsed.toFixed(0)} ms, of which editing ${editing.toFixed(0)} ms`;
}

function acceptFiles(target, button, input, use) {
  button.onclick = () => input.click();
  input.onchange = () => {
    if (input.files[0]) use(input.files[0]);
    input.value = "";
  };
  for (const type of ["dragover", "dragleave", "drop"]) {
    target.addEventListener(type, (event) => {
      if (target !== document.documentElement && !photo) return;
      event.preventDefault();
      event.stopPropagation();
      target.classList.toggle("dropping", type === "dragover");
      if (type === "drop" && event.dataTransfer.files[0]) use(event.dataTransfer.files[0]);
    });
  }
}

function addPanel(domain, attributes) {
  const panel = $("#domain").content.firstElementChild.cloneNode(true);
  const slider = $("input[type=range]", panel);
  let referenceName = "";
  const set = (edit) => {
    edits.set(domain, { ...edit, strength: slider.valueAsNumber });
    update();
  };

  $("legend", panel).textContent = domain;
  const buttons = attributes.map((attribute) =>
    Object.assign(document.createElement("button"), { textContent: attribute, onclick: () => set({ attribute }) }));
  $(".attributes", panel).prepend(...buttons);
  slider.oninput = () => set(edits.get(domain));
  $(".shuffle", panel).onclick = () => set({ ...edits.get(domain), seed: (edits.get(domain).seed ?? 0) + 1 });
  $(".attention", panel).onclick = () => {
    shownMap = shownMap === domain ? null : domain;
    update();
  };
  $(".remove", panel).onclick = () => {
    edits.delete(domain);
    slider.value = 1;
    buttons[0].focus(); // this button is about to be disabled
    update();
  };
  acceptFiles(panel, $(".reference", panel), $(".reference-file", panel), reporting(async (file) => {
    const edit = await (await post("style", { file }, { domain })).json();
    referenceName = file.name;
    set(edit);
  }));

  panels.set(domain, () => {
    const edit = edits.get(domain);
    buttons.forEach((button, index) => { button.ariaPressed = edit?.attribute === attributes[index]; });
    slider.disabled = $(".remove", panel).disabled = $(".attention", panel).disabled = !edit;
    $(".shuffle", panel).disabled = !edit?.attribute;
    $(".attention", panel).ariaPressed = shownMap === domain;
    $("output", panel).value = slider.valueAsNumber.toFixed(2);
    $(".note", panel).textContent = edit?.style ? `Style from ${referenceName}` : edit?.seed ? `Seed ${edit.seed}` : "";
  });
  $("#domains").append(panel);
}

function saveAs(blob, ending) {
  const download = photo.file.name.replace(/\.[^.]*$/, "") + ending;
  Object.assign(document.createElement("a"), { href: urlFor("download", blob), download }).click();
}

acceptFiles(document.documentElement, $("#open"), $("#photo-file"), openPhoto);
document.onpaste = ({ clipboardData }) => clipboardData.files[0] && openPhoto(clipboardData.files[0]);
$("#sample").onclick = reporting(async () => openPhoto(new File([await (await get("sample")).blob()], "portrait.jpg")));
$("#face").onchange = ({ target }) => chooseFace(target.value);
$("#wipe").oninput = ({ target }) => $("#stage").style.setProperty("--wipe", `${target.value}%`);
$("#download").onclick = reporting(async () => {
  const picture = await (await post("edit", photo, { recipe: recipe() })).blob();
  saveAs(picture, `-edited.${picture.type.split("/")[1].replace("jpeg", "jpg")}`);
});
$("#download-recipe").onclick = () => saveAs(new Blob([recipe()]), "-recipe.json");

await reporting(async () => {
  const { domains, order, licence } = await (await get("domains")).json();
  for (const domain of order) addPanel(domain, domains[domain]);
  $("#licence").textContent = `Model licence: ${licence}`;
})();
