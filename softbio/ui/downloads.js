// The js_on_load of a chart's download buttons, which Gradio passes as `element`. See downloads.py.
const SLIDE_WIDTH = 800;
const PNG_SCALE = 3;

element.addEventListener("click", async ({ target }) => {
  const { format } = target.dataset;
  const plot = element.closest(".chart").querySelector(".js-plotly-plot");
  if (!format || !plot) return;
  const { data, layout } = plot;
  // The page's background is transparent and its text mid-grey, for light and dark mode alike.
  const slideLayout = { ...layout, paper_bgcolor: "white", font: { ...layout.font, color: "#222" } };
  const href =
    format === "csv"
      ? `data:text/csv;charset=utf-8,${encodeURIComponent(layout.meta.csv)}`
      : await window.Plotly.toImage(
          { data, layout: slideLayout },
          { format, width: SLIDE_WIDTH, height: plot.offsetHeight, scale: format === "png" ? PNG_SCALE : 1 },
        );
  const download = `${layout.meta.stem ?? `softbio-${plot.closest(".block[id]").id}`}.${format}`;
  Object.assign(document.createElement("a"), { href, download }).click();
});
