// Draws the analysis report's explorer. `explorer.py` writes its data, and `snapshots.py` describes the packing.

const TYPES = { int8: Int8Array, uint8: Uint8Array, int32: Int32Array, float32: Float32Array };
const root = document.getElementById("explorer");
const { models, colormap, codesPerNat } = JSON.parse(document.getElementById("explorer-data").textContent);
const control = (name) => root.querySelector(`[name=${name}]`);
const deepest = models.reduce((a, b) => (b.blocks.length > a.blocks.length ? b : a));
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
  const depth = (deepest.blocks[control("block").value].layer + 1) / deepest.depth;
  const gap = (block) => Math.abs((block.layer + 1) / model.depth - depth);
  const block = model.blocks.reduce((a, b) => (gap(b) < gap(a) ? b : a));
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
  if (model.hasGaussians) maps.gaussian = gaussian(block, arrays, patch, heads);
  return { photo, block, arrays, cell, patch, heads, maps };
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

function draw() {
  const views = models.map(view);
  const peak = (name) => Math.max(...views.map((each) => Math.max(...each.maps[name])));
  const tops = { attention: peak("attention"), similarity: 1, norm: Math.max(peak("norm"), 3) };
  views.forEach((each, index) => {
    const { block, arrays, cell, patch, heads, maps } = each;
    const row = root.querySelectorAll(".model")[index];
    const onPatches = maps.attention.reduce((a, b) => a + b);
    const notes = {
      attention: `0 to ${tops.attention.toPrecision(2)}, square-root scale; ${Math.round(100 * onPatches)}% goes to patches`,
      similarity: "cosine, 0 to 1",
      norm: `0 to ${tops.norm.toFixed(1)} times the median; here ${maps.norm[patch].toFixed(1)}`,
    };
    if (maps.gaussian) {
      tops.gaussian = maps.gaussian[patch] || 1; // a gate can make the bias 0 or negative
      notes.gaussian = `adds ${maps.gaussian[patch].toPrecision(2)} to the logit at its centre`;
    }
    for (const [name, map] of Object.entries(maps)) {
      const power = name === "attention" ? 0.5 : 1; // so that one strong patch does not black out all the others
      const level = (other) => 3 * Math.round(255 * Math.min(Math.max(map[other] / tops[name], 0), 1) ** power);
      const panel = row.querySelector(`.${name}`);
      paint(panel, each, (other) => values(colormap).subarray(level(other), level(other) + 3), notes[name]);
      panel.values = map;
    }
    const colors = values(arrays.colors);
    paint(row.querySelector(".pca"), each, (other) => colors.subarray(3 * other, 3 * other + 3), "three components");
    const which = heads.length > 1 ? "mean of the heads" : `head ${heads[0] + 1}`;
    row.querySelector("output").value = `block ${block.layer + 1}, ${which}, row ${cell[0] + 1}, column ${cell[1] + 1}`;
  });
}

// Moves the point to a (y, x) that is given as shares of one model's input.
function moveTo(model, seen) {
  const { share } = model.photos[control("photo").value];
  seen.forEach((at, axis) => (point[axis] = 0.5 + (Math.min(Math.max(at, 0), 0.999) - 0.5) * share[axis]));
  draw();
}

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
root.querySelectorAll(".model").forEach((row, index) => {
  for (const stage of row.querySelectorAll(".stage")) {
    stage.onpointermove = stage.onpointerdown = ({ clientX, clientY }) => {
      const box = stage.getBoundingClientRect();
      moveTo(models[index], [(clientY - box.top) / box.height, (clientX - box.left) / box.width]);
    };
    stage.onkeydown = (event) => {
      if (!STEPS[event.key]) return;
      event.preventDefault();
      const { block, cell } = view(models[index]);
      const centre = (at, axis) => ((at + STEPS[event.key][axis] + 0.5) / block.grid[axis]) * block.covered[axis];
      moveTo(models[index], cell.map(centre));
    };
  }
});

const mostHeads = Math.max(...models.flatMap((model) => model.blocks.map((block) => block.heads)));
deepest.photos.forEach((photo, index) => control("photo").add(new Option(photo.name, index)));
deepest.blocks.forEach((block, index) => control("block").add(new Option(block.layer + 1, index, false, true)));
for (let head = 0; head < mostHeads; head++) control("head").add(new Option(head + 1, head));
root.onchange = draw;
root.hidden = false;
draw();
