// Corrects the ARIA attributes of Gradio's own elements, as they are added to the page.
new MutationObserver(() => {
  // The first's label hides its visible text, and the second has no role that allows a label.
  for (const element of document.querySelectorAll(":is(button.upload-container, div.empty)[aria-label]")) {
    element.removeAttribute("aria-label");
  }
  // A file list's button for more files is inside another, and has an untranslated label.
  for (const element of document.querySelectorAll("button[title='common.upload']")) {
    Object.assign(element, { role: "group", tabIndex: -1, title: "Add files", ariaLabel: "Add files", ariaHasPopup: null });
    element.querySelector("button")?.setAttribute("title", "Add files");
  }
}).observe(document.documentElement, { childList: true, subtree: true });
