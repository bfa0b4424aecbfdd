// Draws the analysis report's explorer. `explorer.py` writes its data, and `snapshots.py` describes the packing.

const TYPES = { int8: Int8Array, uint8: Uint8Array, int32: Int32Array, float32: Float32Array };
const root = document.getElementById("explorer");
const { models, depths, firstDepth, colormap, codesPerNat } = JSON.parse(document.getElementById("explorer-data").textContent);
const control = (name) => root.querySelector(`[name=${name}]`);
const point = [0.5, 0.5]; // the chosen (y, x) as shares of the whole photo; a model may see only a centre crop

function values(packed) {
  packed.array ??= new TYPES[packed.type](Uint8Array.from(atob(packed.data), (c) => c.charCodeAt(0)).buffer);
  return packed.array;
}

// Returns the dot product of row i of one packed matrix with row j of another.
function dot(arrays, left, i, right, j) {
  const [a, b] = [values(arrays[left]), values(arrays[right])];
  const [aScales, bScales] = [values(arrays[`${left}Scales`]), values(arrays[`${right}Scales`])];
  const width = a.length / aScales.length;
  let sum = 0;
  for (let k = 0; k < width; k++) sum += a[i * width + k] * b[j * width + k];
  return sum * aScales[i] * bScales[j];
}

// Returns one query's attention over the tokens of its window.
function attentionRow(arrays, firstRow, query, tokens) {
  const keys = Array.from({ length: tokens }, (_, key) => key);
  if (arrays.codes) {
    const [codes, peak] = [values(arrays.codes), values(arrays.peaks)[firstRow + query]];
    return keys.map((key) => peak * Math.exp(-codes[(firstRow + query) * tokens + key] / codesPerNat));
  }
  const logits = keys.map((key) => dot(arrays, "queries", firstRow + query, "keys", firstRow + key));
  const top = Math.max(...logits);
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

function attention(block, arrays, patch, heads) {
  const members = values(block.members);
  const place = members.indexOf(patch);
  const [window, tokens] = [Math.floor(place / block.windowSize), block.prefix + block.windowSize];
  const map = new Array(block.grid[0] * block.grid[1]).fill(0);
  for (const head of heads) {
    const firstRow = (window * block.heads + head) * tokens;
    const row = attentionRow(arrays, firstRow, block.prefix + (place % block.windowSize), tokens);
    row.slice(block.prefix).forEach((weight, index) => {
      const member = members[window * block.windowSize + index];
      if (member >= 0) map[member] += weight / heads.length;
    });
  }
  return map;
}

// Returns the bias that one patch adds to its attention logits, averaged over `heads`.
function gaussian(block, arrays, patch, heads) {
  const members = values(block.members);
  const place = members.indexOf(patch);
  const window = Math.floor(place / block.windowSize);
  const columns = block.grid[1];
  const map = new Array(block.grid[0] * columns).fill(0);
  for (const head of heads) {
    const start = 3 * ((window * block.heads + head) * block.windowSize + (place % block.windowSize));
    const [rowVariance, columnVariance, strength] = values(arrays.gaussians).subarray(start, start + 3);
    for (const member of members.subarray(window * block.windowSize, (window + 1) * block.windowSize)) {
      if (member < 0) continue;
      const dy = Math.floor(member / columns) - Math.floor(patch / columns);
      const dx = (member % columns) - (patch % columns);
      map[member] += (strength * Math.exp(-(dy ** 2 / rowVariance + dx ** 2 / columnVariance) / 2)) / heads.length;
    }
  }
  return map;
}

// Returns the block, patch and maps that one model shows for the current controls.
function view(model) {
  const photo = model.photos[control("photo").value];
  const layer = depths[control("block").value][models.indexOf(model)];
  const block = model.blocks[layer];
  const arrays = block.photos[control("photo").value];
  const cell = block.grid.map((cells, axis) => {
    const seen = 0.5 + (point[axis] - 0.5) / photo.share[axis];
    return Math.min(Math.max(Math.floor((seen / block.covered[axis]) * cells), 0), cells - 1);
  });
  const patch = cell[0] * block.grid[1] + cell[1];
  const head = control("head").value;
  const heads = head === "mean" ? [...Array(block.heads).keys()] : [Math.min(head, block.heads - 1)];
  const norms = [...values(arrays.norms)];
  const median = norms.toSorted((a, b) => a - b)[norms.length >> 1];
  const maps = {
    attention: attention(block, arrays, patch, heads),
    similarity: norms.map((_, other) => (other === patch ? 1 : dot(arrays, "features", patch, "features", other))),
    norm: norms.map((norm) => norm / median),
  };
  if (model.hasGaussians) maps.gaussian = arrays.gaussians ? gaussian(block, arrays, patch, heads) : norms.map(() => 0);
  return { photo, layer, block, arrays, cell, patch, heads, maps };
}

function paint(panel, { photo, block, cell }, colorOf, note) {
  const [rows, columns] = block.grid;
  const [canvas, marker, image] = ["canvas", ".marker", "img"].map((selector) => panel.querySelector(selector));
  const pixels = new ImageData(columns, rows);
  for (let patch = 0; patch < rows * columns; patch++) pixels.data.set([...colorOf(patch), 255], 4 * patch);
  Object.assign(canvas, { width: columns, height: rows }).getContext("2d").putImageData(pixels, 0, 0);
  const [height, width] = block.covered.map((share) => 100 * share);
  canvas.style.cssText = `width: ${width}%; height: ${height}%`;
  marker.style.cssText = `width: ${width / columns}%; height: ${height / rows}%;
    left: ${(cell[1] * width) / columns}%; top: ${(cell[0] * height) / rows}%`;
  if (image.getAttribute("src") !== photo.source) image.src = photo.source;
  panel.querySelector("small").textContent = note;
}

const colorAt = (level) => values(colormap).subarray(3 * level, 3 * level + 3);
const rounded = (value) => Number(value.toPrecision(2));

function drawModel(model, row) {
  const shown = view(model);
  const { layer, arrays, cell, patch, heads, maps } = shown;
  const onPatches = maps.attention.reduce((a, b) => a + b);
  const centre = maps.gaussian?.[patch] ?? 0;
  const tops = {
    attention: Math.max(...maps.attention) || 1,
    gaussian: Math.abs(centre) < 0.1 ? 0.1 : centre, // a bias that is nearly off stays dark
    similarity: 1,
    norm: Math.max(...maps.norm, 3),
  };
  const notes = {
    attention: `${Math.round(100 * onPatches)}% goes to patches`,
    gaussian: arrays.gaussians ? `adds up to ${rounded(centre)} to a logit` : "none in this block",
    similarity: "cosine",
    norm: `times the median; here ${maps.norm[patch].toFixed(1)}`,
  };
  for (const [name, map] of Object.entries(maps)) {
    const power = name === "attention" ? 0.5 : 1; // so that one strong patch does not black out all the others
    const level = (other) => Math.round(255 * Math.min(Math.max(map[other] / tops[name], 0), 1) ** power);
    const panel = row.querySelector(`.${name}`);
    paint(panel, shown, (other) => colorAt(level(other)), notes[name]);
    const ticks = panel.querySelectorAll(".colorbar span");
    ticks.forEach((tick, index) => (tick.textContent = rounded(tops[name] * (index / 2) ** (1 / power))));
    panel.values = map;
  }
  const colors = values(arrays.colors);
  paint(row.querySelector(".pca"), shown, (other) => colors.subarray(3 * other, 3 * other + 3), "three components");
  const which = heads.length > 1 ? "mean of the heads" : `head ${heads[0] + 1}`;
  row.querySelector("output").value = `block ${layer + 1}, ${which}, row ${cell[0] + 1}, column ${cell[1] + 1}`;
}

const rows = root.querySelectorAll(".model");
const draw = () => models.forEach((model, index) => drawModel(model, rows[index]));
const isHeld = () => root.classList.contains("held");

// Moves the point to a (y, x) that is given as shares of one model's input.
function moveTo(model, seen) {
  const { share } = model.photos[control("photo").value];
  seen.forEach((at, axis) => (point[axis] = 0.5 + (Math.min(Math.max(at, 0), 0.999) - 0.5) * share[axis]));
  draw();
}

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
models.forEach((model, index) => {
  for (const stage of rows[index].querySelectorAll(".stage")) {
    const follow = ({ clientX, clientY }) => {
      const box = stage.getBoundingClientRect();
      moveTo(model, [(clientY - box.top) / box.height, (clientX - box.left) / box.width]);
    };
    stage.onpointermove = (event) => {
      if (event.pointerType === "mouse" && !isHeld()) follow(event); // a finger that moves is scrolling
    };
    stage.onclick = (event) => {
      const heldPatch = isHeld() ? view(model).patch : null;
      follow(event);
      root.classList.toggle("held", view(model).patch !== heldPatch);
    };
    stage.onkeydown = (event) => {
      if (!STEPS[event.key]) return;
      event.preventDefault();
      const { block, cell } = view(model);
      const centre = (at, axis) => ((at + STEPS[event.key][axis] + 0.5) / block.grid[axis]) * block.covered[axis];
      root.classList.add("held");
      moveTo(model, cell.map(centre));
    };
  }
});

const mostHeads = Math.max(...models.flatMap((model) => Object.values(model.blocks).map((block) => block.heads)));
models[0].photos.forEach((photo, index) => control("photo").add(new Option(photo.name, index)));
depths.forEach((layers, index) => {
  const blocks = layers.map((layer) => layer + 1);
  const label = new Set(blocks).size > 1 ? blocks.join(" / ") : blocks[0];
  control("block").add(new Option(label, index, false, index === firstDepth));
});
for (let head = 0; head < mostHeads; head++) control("head").add(new Option(head + 1, head));
const stops = Array.from({ length: 16 }, (_, stop) => `rgb(${colorAt(17 * stop)})`);
root.style.setProperty("--colormap", `linear-gradient(to right, ${stops})`);
root.onchange = draw;
root.hidden = false;
draw();
