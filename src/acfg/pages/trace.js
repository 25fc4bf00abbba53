"use strict";
const $ = (id) => document.getElementById(id);
const { traces } = JSON.parse($("data").textContent);
const AREA = { left: 90, top: 14, width: 950, height: 430 };
let trace, step, timer;

const shade = (confidence) => [244 - 228 * confidence, 248 - 178 * confidence, 255 - 105 * confidence];
const isChanged = (choice) => choice.revealed && (choice.token !== choice.unguided_token || choice.unguided_revealed === false);
const element = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });

// Returns the text of each token. A character that spans several tokens is shown with the last of them.
function tokenTexts(ids, { pieces, mask_id }) {
  const decoder = new TextDecoder(), encoder = new TextEncoder();
  return ids.map((id) => {
    const parts = (id === mask_id ? " ░" : pieces[id]).split(/\\x([89a-f][0-9a-f])/);
    const bytes = parts.flatMap((part, i) => (i % 2 ? [parseInt(part, 16)] : [...encoder.encode(part)]));
    return decoder.decode(Uint8Array.from(bytes), { stream: true });
  });
}

function showTokens() {
  const ids = [...trace.ids];
  let before;
  for (const { choices, masked_again } of trace.steps.slice(0, step + 1)) {
    before = [...ids];
    for (const choice of choices) if (choice.revealed) ids[choice.position] = choice.token;
    for (const position of masked_again) ids[position] = trace.mask_id;
  }
  const { confidence, remasked, choices, masked_again, replaced, inserted } = trace.steps[step];
  const spans = tokenTexts(ids, trace).map((text, position) => {
    const span = element("span", text, ids[position] === trace.mask_id ? "mask" : "");
    span.classList.toggle("given", trace.ids[position] !== trace.mask_id);
    span.classList.toggle("line-break", /^[\r\n]+$/.test(text)); // a line break has no width, so draw a symbol
    span.title = `position ${position}, confidence ${confidence[position]}`;
    return span;
  });
  for (const position of remasked) spans[position].classList.add("remasked");
  for (const choice of choices) {
    spans[choice.position].classList.add(isChanged(choice) ? "changed" : choice.revealed ? "revealed" : "instead");
  }
  for (const position of inserted) spans[position].classList.add("inserted");
  for (const position of [...masked_again, ...replaced]) {
    // The token may have been written after this step's prediction, and so is not in `before`.
    const written = choices.find((choice) => choice.position === position && choice.revealed);
    const text = trace.pieces[masked_again.includes(position) && written ? written.token : before[position]];
    spans[position].prepend(element("del", text, /^[\r\n]+$/.test(text) ? "line-break" : ""));
  }
  for (const later of trace.steps.slice(step + 1)) for (const position of later.inserted) spans[position].hidden = true;
  $("tokens").replaceChildren(...spans);
  // The last editing step of a block has no choices.
  if (choices.length) $("tokens").scrollTop = spans[choices[0].position].offsetTop - $("tokens").clientHeight / 2;
}

function showChoices() {
  const rows = trace.steps[step].choices.map((choice) => {
    const row = element("tr", "");
    const side = (token, confidence, revealed) => [
      element("td", JSON.stringify(trace.pieces[token]), "text"),
      element("td", confidence.toFixed(3)),
      element("td", revealed === null ? "unknown" : revealed ? "yes" : "no"),
    ];
    row.append(
      element("td", choice.position),
      ...side(choice.token, choice.confidence, choice.revealed),
      ...side(choice.unguided_token, choice.unguided_confidence, choice.unguided_revealed),
    );
    return row;
  });
  $("choices").replaceChildren(...rows);
}

// Clears a canvas and draws its axes: steps on x, and y ticks given as [fraction of the height, label].
function drawAxes(canvas, name, ticks) {
  const ctx = canvas.getContext("2d"), count = trace.steps.length;
  ctx.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(ctx, { font: "24px system-ui", fillStyle: "#566070", textAlign: "right", textBaseline: "middle" });
  for (const [share, label] of ticks) ctx.fillText(label, AREA.left - 10, AREA.top + share * AREA.height);
  ctx.textAlign = "center";
  for (let i = 0; i < count; i += Math.ceil(count / 8)) ctx.fillText(i + 1, xOfStep(i + 0.5), AREA.top + AREA.height + 22);
  ctx.fillText("step", xOfStep(count / 2), canvas.height - 18);
  ctx.save();
  ctx.rotate(-Math.PI / 2);
  ctx.fillText(name, -AREA.top - AREA.height / 2, 14);
  ctx.restore();
  return ctx;
}

const xOfStep = (steps) => AREA.left + (steps / trace.steps.length) * AREA.width;

function markStep(ctx) {
  Object.assign(ctx, { strokeStyle: "#1c2430", lineWidth: 2 });
  ctx.strokeRect(xOfStep(step), AREA.top, xOfStep(step + 1) - xOfStep(step), AREA.height);
}

function showHeatMap() {
  const [start, stop] = $("whole").checked ? [0, trace.ids.length] : trace.answer, rows = stop - start;
  const ticks = [0, Math.floor(rows / 2), rows - 1].map((row) => [(row + 0.5) / rows, start + row]);
  const ctx = drawAxes($("heat"), "position", ticks), image = new ImageData(trace.steps.length, rows);
  trace.steps.forEach(({ confidence }, column) => {
    for (let row = 0; row < rows; row++) {
      image.data.set([...shade(confidence[start + row]), 255], 4 * (row * image.width + column));
    }
  });
  const cells = new OffscreenCanvas(image.width, rows);
  cells.getContext("2d").putImageData(image, 0, 0);
  ctx.imageSmoothingEnabled = false;
  ctx.drawImage(cells, AREA.left, AREA.top, AREA.width, AREA.height);
  const radius = Math.max(1.5, Math.min(5, AREA.height / rows / 2));
  const dot = (column, position, colour) => {
    if (position >= stop) return; // a block diffusion model also fills the rest of its last block
    ctx.fillStyle = colour;
    ctx.beginPath();
    ctx.arc(xOfStep(column + 0.5), AREA.top + ((position - start + 0.5) / rows) * AREA.height, radius, 0, 7);
    ctx.fill();
  };
  trace.steps.forEach(({ choices, masked_again, replaced }, column) => {
    for (const { position, revealed } of choices) if (revealed) dot(column, position, "#f59e0b");
    for (const position of [...masked_again, ...replaced]) dot(column, position, "#e5243b");
  });
  markStep(ctx);
}

function showLines() {
  const levels = [0, 0.25, 0.5, 0.75, 1];
  const ctx = drawAxes($("lines"), "confidence", levels.map((level) => [1 - level, level]));
  ctx.fillStyle = "#e2e6ec";
  for (const level of levels) ctx.fillRect(AREA.left, AREA.top + level * AREA.height, AREA.width, 2);
  [["mean_confidence", "mean", "#104696"], ["min_confidence", "minimum", "#d9480f"]].forEach(([key, name, colour], i) => {
    Object.assign(ctx, { strokeStyle: colour, fillStyle: colour, lineWidth: 4, lineCap: "round", textAlign: "right" });
    ctx.beginPath();
    trace.steps.forEach((each, column) => {
      const point = [xOfStep(column + 0.5), AREA.top + (1 - each[key]) * AREA.height];
      if (column === 0) ctx.moveTo(...point);
      ctx.lineTo(...point);
    });
    ctx.stroke();
    ctx.fillText(`${name} ${trace.steps[step][key].toFixed(2)}`, AREA.left + AREA.width - 200 * (1 - i), $("lines").height - 18);
  });
  markStep(ctx);
}

function goToStep(to) {
  step = Math.max(0, Math.min(to, trace.steps.length - 1));
  const changed = trace.steps.filter(({ choices }) => choices.some(isChanged)).length;
  const isUnknown = trace.steps.some(({ choices }) => choices.some((choice) => choice.unguided_revealed === null));
  const { scale, remasked, fork } = trace.steps[step];
  $("slider").value = step;
  $("counter").textContent = `Step ${step + 1} of ${trace.steps.length}`;
  $("about").textContent = `${trace.guidance}. Guidance changed ${isUnknown ? "at least " : ""}${changed} of ${trace.steps.length} steps (marked under the slider). ` +
    (isUnknown ? "The sampler chooses its own positions, so it is not known which ones it would unmask without guidance. " : "") +
    `This step: scale ${+scale.toFixed(3)}, ${remasked.length} tokens re-masked for the unconditional pass.` +
    (trace.sampler === "default" ? "" : ` Sampler: ${trace.sampler}.`) +
    (trace.fork ? ` Fork ${trace.fork} became the answer. This step was taken by fork ${fork}.` : "");
  for (const show of [showTokens, showChoices, showHeatMap, showLines]) show();
}

function play(on) {
  clearInterval(timer);
  timer = on && setInterval(() => (step + 1 < trace.steps.length ? goToStep(step + 1) : play(false)), 250);
  $("play").textContent = on ? "Pause" : "Play";
  if (on && step + 1 === trace.steps.length) goToStep(0);
}

function select(index) {
  trace = traces[index];
  $("model").textContent = trace.model;
  $("slider").max = trace.steps.length - 1;
  const marks = trace.steps.flatMap(({ choices }, i) => {
    if (!choices.some(isChanged)) return [];
    const mark = Object.assign(element("span", ""), { title: `Guidance changed step ${i + 1}`, onclick: () => goToStep(i) });
    mark.style.left = `${(100 * i) / Math.max(trace.steps.length - 1, 1)}%`;
    return [mark];
  });
  $("marks").replaceChildren(...marks);
  goToStep(0);
}

traces.forEach((each, index) => {
  const prompt = tokenTexts(each.ids.filter((id) => id !== each.mask_id), each);
  $("which").append(new Option(`${index + 1}: ${prompt.join("").slice(-80)}`, index));
});
$("colour-bar").firstElementChild.style.background = `linear-gradient(to right, rgb(${shade(0)}), rgb(${shade(1)}))`;
$("which").hidden = traces.length === 1;
$("which").onchange = () => select(+$("which").value);
$("slider").oninput = () => goToStep(+$("slider").value);
$("back").onclick = () => goToStep(step - 1);
$("forward").onclick = () => goToStep(step + 1);
$("play").onclick = () => play(!timer);
$("whole").onchange = showHeatMap;
for (const canvas of [$("heat"), $("lines")]) {
  canvas.onclick = ({ offsetX }) => {
    goToStep(Math.floor(((offsetX * canvas.width / canvas.clientWidth - AREA.left) / AREA.width) * trace.steps.length));
  };
}
document.onkeydown = ({ key, target }) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move && target !== $("slider") && target !== $("which")) goToStep(step + move);
};
select(0);
