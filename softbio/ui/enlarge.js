// Shows a clicked heatmap in the page's dialog. Any click in the dialog, or Escape, closes it.
document.addEventListener("click", ({ target }) => {
  const dialog = document.querySelector("#enlarged");
  if (dialog?.open) return dialog.close();
  if (!target.matches?.(".action-tab :is(figure, .maps) img") || target.closest("button, a, .placeholder")) return;
  Object.assign(dialog.querySelector("img"), { src: target.src, alt: target.alt });
  dialog.querySelector("p").textContent = target.alt;
  dialog.style.setProperty("--aspect-ratio", target.naturalWidth / target.naturalHeight);
  dialog.showModal();
});
