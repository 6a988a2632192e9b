"use strict";
const byId = (id) => document.getElementById(id);
const minus = (text) => String(text).replace(/^-/, "−");

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...body.rows].sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
    const [x, y] = [a.dataset.number, b.dataset.number];
    if (x !== undefined && y !== undefined) return sign * Math.sign(x - y);
    if (x !== y) return x === undefined ? 1 : -1; // blanks stay last
    return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  });
  body.append(...rows);
}

// Coordinates at (x, y), counted in pixels from the image's lower left corner; null off the sky.
function coordinates(sky, x, y) {
  if (x < 0 || y < 0 || x >= sky.width || y >= sky.height) return null;
  if (sky.linear) return [x, y].map((at, i) => sky.linear[i][0] + at * sky.linear[i][1]);
  let lon, lat;
  if (sky.hammer) {
    const u = (0.5 - x / sky.width) * 4 * Math.SQRT2;
    const v = (y / sky.height - 0.5) * 2 * Math.SQRT2;
    const z2 = 1 - (u / 4) ** 2 - (v / 2) ** 2;
    if (z2 < 0.5) return null;
    lon = 2 * Math.atan2((Math.sqrt(z2) * u) / 2, 2 * z2 - 1);
    lat = Math.asin(Math.sqrt(z2) * v);
  } else {
    const u = (x / sky.width) * (sky.mesh[0].length - 1);
    const v = (y / sky.height) * (sky.mesh.length - 1);
    const [i, j] = [Math.floor(u), Math.floor(v)];
    const corners = [sky.mesh[j][i], sky.mesh[j][i + 1], sky.mesh[j + 1][i], sky.mesh[j + 1][i + 1]];
    if (corners.flat().includes(null)) return null;
    const weights = [(i + 1 - u) * (j + 1 - v), (u - i) * (j + 1 - v), (i + 1 - u) * (v - j), (u - i) * (v - j)];
    const [a, b, c] = [0, 1, 2].map((k) => corners.reduce((sum, corner, n) => sum + corner[k] * weights[n], 0));
    lon = Math.atan2(b, a);
    lat = Math.atan2(c, Math.hypot(a, b));
  }
  return [((lon * 180) / Math.PI + 360) % 360, (lat * 180) / Math.PI];
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function startViewer({ layers, canvases }) {
  const OFF_SKY = 0, MASKED = 1, FIRST_LEVEL = 2, MOST_ZOOM = 128;
  const map = byId("map"), pen = map.getContext("2d");
  const view = { zoom: 1, x: 0.5, y: 0.5 }; // the centre, in shares of the image
  let sky, band, codes, colours, ranks, request = 0;

  // Screen pixels to an image pixel.
  const scale = () => Math.min(map.width / sky.width, map.height / sky.height) * view.zoom;
  const toImage = (x, y) => [
    view.x * sky.width + (x - map.width / 2) / scale(),
    view.y * sky.height - (y - map.height / 2) / scale(),
  ];
  const toScreen = ([x, y]) => [
    map.width / 2 + (x + 0.5 - view.x * sky.width) * scale(),
    map.height / 2 - (y + 0.5 - view.y * sky.height) * scale(),
  ];
  function pointed(event) {
    const ratio = map.width / map.clientWidth;
    return toImage(event.offsetX * ratio, event.offsetY * ratio);
  }

  // A screen pixel shows the most extreme image pixel under it, so a lone source shows at any size.
  function drawImage() {
    const image = pen.createImageData(map.width, map.height), out = new Uint32Array(image.data.buffer);
    const [left, top] = toImage(0, 0), step = 1 / scale();
    const span = (start, size) => {
      const middle = Math.floor(start + step / 2);
      const [first, end] = step < 1 ? [middle, middle + 1] : [Math.round(start), Math.round(start + step)];
      return [Math.max(first, 0), Math.min(end, size)];
    };
    const columns = Array.from({ length: map.width }, (_, x) => span(left + x * step, sky.width));
    for (let y = 0; y < map.height; y++) {
      const [low, high] = span(top - (y + 1) * step, sky.height);
      for (let x = 0; x < map.width; x++) {
        let best = OFF_SKY;
        for (let row = low; row < high; row++) {
          for (let column = columns[x][0]; column < columns[x][1]; column++) {
            const code = codes[row * sky.width + column];
            if (ranks[code] > ranks[best]) best = code;
          }
        }
        out[y * map.width + x] = colours[best];
      }
    }
    pen.putImageData(image, 0, 0);
  }

  function drawGrid(unit) {
    const [left, top] = toScreen([-0.5, sky.height - 0.5]), [right, bottom] = toScreen([sky.width - 0.5, -0.5]);
    const box = [Math.max(left, 0), Math.max(top, 0), Math.min(right, map.width), Math.min(bottom, map.height)];
    const inside = ([x, y]) => x >= box[0] && y >= box[1] + 8 * unit && x <= box[2] && y <= box[3] - 2 * unit;
    pen.save();
    pen.beginPath();
    pen.rect(left, top, right - left, bottom - top);
    pen.clip();
    pen.font = `${12 * unit}px system-ui, sans-serif`;
    pen.lineJoin = "round";
    for (const line of sky.lines) {
      const points = line.points.filter((point) => point[0] !== null).map(toScreen);
      pen.beginPath();
      points.forEach((point, i) => {
        const overSeam = !i || Math.abs(point[0] - points[i - 1][0]) > (right - left) / 2;
        overSeam ? pen.moveTo(...point) : pen.lineTo(...point);
      });
      pen.lineWidth = 0.6 * unit;
      pen.strokeStyle = "rgba(128, 128, 128, 0.6)";
      pen.stroke();
      const seen = points.filter(inside).sort((a, b) => (line.meridian ? b[1] - a[1] : a[0] - b[0]));
      // On the whole sky, meridians meet at the poles, so their labels go midway.
      const at = sky.hammer && line.meridian ? seen[Math.floor(seen.length * 0.42)] : seen[0];
      if (!at) continue;
      pen.lineWidth = 2.5 * unit;
      [pen.strokeStyle, pen.fillStyle] = band.diverging ? ["white", "#333"] : ["black", "white"];
      pen.strokeText(line.label, at[0] + 3 * unit, at[1] - 3 * unit);
      pen.fillText(line.label, at[0] + 3 * unit, at[1] - 3 * unit);
    }
    pen.restore();
  }

  function drawSources(unit) {
    pen.lineWidth = unit;
    pen.strokeStyle = band.diverging ? "black" : "#5ee6ff";
    const radius = Math.max((map.clientWidth < 600 ? 5 : 8) * unit, 3 * scale());
    for (const mark of sky.marks.flat()) {
      if (mark[0] === null || !coordinates(sky, mark[0] + 0.5, mark[1] + 0.5)) continue;
      pen.beginPath();
      pen.arc(...toScreen(mark), radius, 0, 2 * Math.PI);
      pen.stroke();
    }
  }

  function draw() {
    if (!codes) return;
    const unit = window.devicePixelRatio;
    const height = Math.max(Math.min((map.clientWidth * sky.height) / sky.width, 0.75 * innerHeight), 120);
    map.width = Math.round(map.clientWidth * unit);
    map.height = Math.round(height * unit);
    for (const [axis, size] of [["x", "width"], ["y", "height"]]) {
      const fits = sky[size] * scale() <= map[size] + 1;
      view[axis] = fits ? 0.5 : Math.min(Math.max(view[axis], 0), 1);
    }
    drawImage();
    if (byId("grid").checked) drawGrid(unit);
    if (byId("marks").checked) drawSources(unit);
    byId("zoom").value = `${Number(view.zoom.toPrecision(3))}×`;
    map.classList.toggle("zoomed", view.zoom > 1);
  }

  function zoomBy(factor, [x, y] = [view.x * sky.width, view.y * sky.height]) {
    const zoom = Math.min(Math.max(view.zoom * factor, 1), MOST_ZOOM);
    view.x = x / sky.width + ((view.x - x / sky.width) * view.zoom) / zoom;
    view.y = y / sky.height + ((view.y - y / sky.height) * view.zoom) / zoom;
    view.zoom = zoom;
    draw();
  }

  function showLegend(layer, levels) {
    byId("colours").style.background = `linear-gradient(to right, ${levels.map((hex) => `#${hex}`)})`;
    byId("ticks").replaceChildren(
      ...band.ticks.map(([value, share]) => {
        const tick = document.createElement("span");
        tick.textContent = minus(value);
        tick.style.left = `${100 * share}%`;
        return tick;
      }),
    );
    byId("quantity").textContent = layer.label;
    byId("reduction").textContent = layer.note;
  }

  async function showBand() {
    const layer = layers[byId("layer").selectedIndex], chosen = layer.bands[byId("band").selectedIndex];
    const mine = ++request;
    map.setAttribute("aria-busy", "true");
    const unpacked = await unpack(chosen.data);
    if (mine !== request) return;
    [sky, band, codes] = [canvases[layer.canvas], chosen, unpacked];
    const levels = band.colours.match(/.{6}/g), middle = band.diverging ? (levels.length - 1) / 2 : 0;
    const grey = getComputedStyle(map).getPropertyValue("--masked").trim().slice(1);
    const bytes = ["ffffff", grey, ...levels].flatMap((hex) => `${hex}ff`.match(/../g));
    colours = new Uint32Array(Uint8Array.from(bytes, (pair) => parseInt(pair, 16)).buffer);
    ranks = Float32Array.from([-2, -1, ...levels.map((_, level) => Math.abs(level - middle))]);
    showLegend(layer, levels);
    draw();
    map.setAttribute("aria-busy", "false");
  }

  function showLayer() {
    const select = byId("band"), before = select.value, { bands } = layers[byId("layer").selectedIndex];
    select.replaceChildren(...bands.map(({ title }) => new Option(title)));
    select.selectedIndex = Math.max(bands.findIndex(({ title }) => title === before), 0);
    select.disabled = bands.length < 2;
    showBand();
  }

  function tell(event) {
    const [x, y] = pointed(event), place = coordinates(sky, x, y);
    if (!place) return;
    const parts = place.map((value, i) => {
      const text = sky.linear ? Number(value.toPrecision(6)) : `${value.toFixed(sky.decimals)}°`;
      return `${sky.axes[i]} = ${minus(text)}`;
    });
    const code = codes[Math.floor(y) * sky.width + Math.floor(x)], level = code - FIRST_LEVEL;
    const sign = level === band.values.length - 1 ? "≥" : level === 0 && band.values[0] ? "≤" : "≈";
    parts.push(code <= MASKED ? "masked" : `value ${sign} ${minus(band.values[level])}`);
    byId("readout").textContent = parts.join(", ");
  }

  function showSource(row) {
    const mark = sky.marks[row.closest("table").dataset.table][row.dataset.row];
    if (!mark || mark[0] === null) return;
    const zoom = Math.min(Math.max(sky.width / 100, 2), MOST_ZOOM);
    Object.assign(view, { x: (mark[0] + 0.5) / sky.width, y: (mark[1] + 0.5) / sky.height, zoom });
    draw();
    byId("maps").scrollIntoView();
  }

  let held = null; // the image position that a drag holds under the pointer
  const on = (target, type, act) => target.addEventListener(type, (event) => codes && act(event));
  on(map, "pointerdown", (event) => {
    held = pointed(event);
    map.setPointerCapture(event.pointerId);
    tell(event);
  });
  on(map, "lostpointercapture", () => (held = null));
  on(map, "pointermove", (event) => {
    if (held) {
      const [x, y] = pointed(event);
      view.x += (held[0] - x) / sky.width;
      view.y += (held[1] - y) / sky.height;
      draw();
    }
    tell(event);
  });
  on(map, "dblclick", (event) => zoomBy(2, pointed(event)));
  on(map, "wheel", (event) => {
    if (!event.ctrlKey && view.zoom === 1) return; // a reader is scrolling past
    event.preventDefault();
    zoomBy(event.deltaY < 0 ? 1.25 : 0.8, pointed(event));
  });
  on(byId("zoom-in"), "click", () => zoomBy(2));
  on(byId("zoom-out"), "click", () => zoomBy(0.5));
  on(byId("zoom-reset"), "click", () => zoomBy(0));
  for (const id of ["grid", "marks"]) on(byId(id), "change", draw);
  on(window, "resize", draw);
  for (const button of document.querySelectorAll("td.cutout button")) {
    on(button, "click", () => showSource(button.closest("tr")));
  }
  byId("band").addEventListener("change", showBand);
  byId("layer").addEventListener("change", showLayer);
  byId("layer").append(...layers.map(({ name }) => new Option(name)));
  showLayer();
}

for (const button of document.querySelectorAll("th button")) {
  button.parentNode.addEventListener("click", () => sortBy(button.parentNode));
}
if (byId("map")) startViewer(JSON.parse(byId("data").textContent));
