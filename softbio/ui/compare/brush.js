// The client side of brush.py. The Compare tab's state key `paint` holds the finished strokes.
(() => {
  // In fractions of the crop's size. Closer points are dropped, which bounds the request size.
  const MIN_POINT_DISTANCE = 0.006;
  const CANVAS_SELECTOR = "#brush-canvas canvas";
  // The stroke in progress: {pointerId, cropId, points}.
  let activeStroke = null;

  const getStrokes = (canvas) => {
    const paint = window.softbio.getState("compare")?.paint;
    return paint?.crop_id === canvas.dataset.cropId ? paint.strokes : [];
  };

  const drawStrokes = () => {
    const canvas = document.querySelector(CANVAS_SELECTOR);
    if (!canvas) return;
    const { width, height, dataset } = canvas;
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, width, height);
    Object.assign(context, {
      strokeStyle: dataset.colour,
      lineWidth: Number(dataset.strokeWidth),
      lineCap: "round",
      lineJoin: "round",
    });
    const activePoints = activeStroke?.cropId === dataset.cropId ? [activeStroke.points] : [];
    for (const points of [...getStrokes(canvas), ...activePoints]) {
      context.beginPath();
      // The offset makes a stroke of one point visible.
      context.moveTo(points[0][0] * width + 0.01, points[0][1] * height);
      for (const [x, y] of points) context.lineTo(x * width, y * height);
      context.stroke();
    }
  };

  const setStrokes = (canvas, strokes) =>
    window.softbio.dispatch("compare", { paint: { crop_id: canvas.dataset.cropId, strokes } });

  const addPoint = (canvas, { clientX, clientY }) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    const [x, y] = [(clientX - left) / width, (clientY - top) / height].map((value) => Number(value.toFixed(3)));
    const previous = activeStroke.points.at(-1);
    if (previous && Math.hypot(x - previous[0], y - previous[1]) < MIN_POINT_DISTANCE) return;
    activeStroke.points.push([x, y]);
    drawStrokes();
  };

  const finishStroke = (event) => {
    if (event.pointerId !== activeStroke?.pointerId) return;
    const { cropId, points } = activeStroke;
    const canvas = document.querySelector(CANVAS_SELECTOR);
    activeStroke = null;
    if (canvas?.dataset.cropId === cropId) setStrokes(canvas, [...getStrokes(canvas), points]);
  };

  const listeners = {
    pointerdown: (event) => {
      if (!event.target.matches?.(CANVAS_SELECTOR) || event.button !== 0 || !event.isPrimary) return;
      event.target.setPointerCapture(event.pointerId);
      activeStroke = { pointerId: event.pointerId, cropId: event.target.dataset.cropId, points: [] };
      addPoint(event.target, event);
    },
    pointermove: (event) => {
      if (event.pointerId === activeStroke?.pointerId) addPoint(event.target, event);
    },
    pointerup: finishStroke,
    pointercancel: finishStroke,
    click: ({ target }) => {
      const command = target.dataset?.brush;
      const canvas = document.querySelector(CANVAS_SELECTOR);
      if (command && canvas) setStrokes(canvas, command === "undo" ? getStrokes(canvas).slice(0, -1) : []);
    },
    load: ({ target }) => target.matches?.("#brush-canvas img") && drawStrokes(),
    "softbio-state": drawStrokes,
  };
  for (const [name, listener] of Object.entries(listeners)) {
    document.addEventListener(name, listener, true);
  }
})();
