// The client side of actions.py. Each tab holds its requested state, and numbers every change.
// One request is in flight at a time, and it always carries the full latest state.
window.softbio = (() => {
  const tabs = {};
  const createSessionId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
  const getTab = (name) =>
    (tabs[name] ??= { sessionId: createSessionId(), number: 0, sentNumber: 0, queuedOverrides: [], queuedDownloads: [] });
  const getTabName = (element) => element.closest(".action-tab").id.replace(/-tab$/, "");
  // The tab that received a new image, until the next click or key press.
  let tabWithNewImage = null;
  for (const name of ["click", "keydown", "pointerdown"]) {
    document.addEventListener(name, () => (tabWithNewImage = null), true);
  }

  // The name of the selected tab.
  let activeName = null;
  // The tab in which an image or a person was selected last. The other image tabs follow it.
  let imageSource = null;
  const openedParameters = new URLSearchParams(location.search);
  // Gradio selects the first tab before `openLink` runs.
  let isLinkOpened = false;

  // The number box that is being edited, whose text a reply must not replace.
  let editedInput = null;
  const RETRY_MILLISECONDS = 2000;

  // Tabs with jobs keep their session and state across a reload. The entry exists only between two
  // pages, so a duplicated browser tab gets its own sessions.
  try {
    for (const [name, saved] of JSON.parse(sessionStorage.softbio ?? "[]")) Object.assign(getTab(name), saved);
    addEventListener("pageshow", () => delete sessionStorage.softbio);
    addEventListener("pagehide", () => {
      const entries = Object.entries(tabs).filter(([, tab]) => tab.hasJobs);
      sessionStorage.softbio = JSON.stringify(
        entries.map(([name, { sessionId, state, number, hasJobs }]) => [name, { sessionId, state, number, hasJobs }]),
      );
    });
  } catch {
    // An embedding page may deny access to sessionStorage. A reload then starts new sessions.
  }

  const showProgress = (name, progress) => {
    const status = document.querySelector(`#${name}-tab .job-status`);
    if (!status) return;
    status.hidden = !progress;
    if (!progress) return;
    const [label, bar] = status.children;
    if (label.textContent !== progress.text) label.textContent = progress.text;
    if (progress.fraction) bar.value = progress.fraction;
    else bar.removeAttribute("value");
  };

  const sendState = (name) => {
    const tab = getTab(name);
    const isPending = tab.isBusy || tab.uploadToken || tab.sentNumber < tab.number;
    const isFollowUp = tab.followUpNumber === tab.number;
    document.body.toggleAttribute(`data-${name}-busy`, Boolean(isPending && !isFollowUp));
    document.body.toggleAttribute(`data-${name}-follow-up`, Boolean(isPending && isFollowUp));
    document.dispatchEvent(new Event("softbio-state"));
    if (tab.isBusy) {
      if (tab.cancelledNumber !== tab.sentNumber && tab.sentNumber < tab.number) {
        tab.cancelledNumber = tab.sentNumber;
        tab.trigger("input", { session_id: tab.sessionId, number: tab.number });
      }
    } else if (!tab.uploadToken && tab.sentNumber < tab.number) {
      tab.isBusy = true;
      tab.sentNumber = tab.number;
      tab.trigger("submit", {
        session_id: tab.sessionId,
        number: tab.number,
        state: { ...tab.state },
        shown: tab.renderedState ?? null,
        is_follow_up: isFollowUp,
      });
    }
  };

  const applyOverrides = (tab, overrides) => {
    const keys = Object.keys(overrides);
    if ("picture" in overrides) [tab.uploadToken, tabWithNewImage] = [null, tab];
    if ("clip" in overrides || overrides.is_cancelled) tab.uploadToken = null;
    if ("picture" in overrides || "person" in overrides) [tab.state.person_box, imageSource] = [null, tab];
    if (keys.length) tab.openedLink = null;
    // An attribute that the server selected for one person is selected again for the next.
    if ("person" in overrides && !tab.state.is_attribute_selected) tab.state.attribute = null;
    if ("attribute" in overrides) tab.state.is_attribute_selected = overrides.attribute !== null;
    Object.assign(tab.state, { open: null }, ...keys.map((key) => tab.resets[key]), overrides);
    tab.number += 1;
  };

  const dispatch = (name, overrides = {}, force = true) => {
    const tab = getTab(name);
    if (!tab.trigger) return void tab.queuedOverrides.push(overrides);
    // A download stays in the state until it is delivered, and further ones wait for it.
    if (overrides.download && tab.state.download) {
      const pendingDownloads = [tab.state.download, ...tab.queuedDownloads];
      return void (pendingDownloads.includes(overrides.download) || tab.queuedDownloads.push(overrides.download));
    }
    const keys = Object.keys(overrides);
    // A dropdown also emits its unchanged value on blur.
    const isUnchanged = (key) => JSON.stringify(tab.state[key]) === JSON.stringify(overrides[key]);
    if (!force && keys.every(isUnchanged)) return;
    // Gradio emits control events with a delay. Drop those that belong to the previous image.
    if (!force && tabWithNewImage === tab && keys.every((key) => key in tab.resets.picture)) return;
    if (keys.length) showNotices([]);
    applyOverrides(tab, overrides);
    sendState(name);
  };

  const showNotices = (messages) => {
    const createNotice = (textContent) =>
      Object.assign(document.createElement("p"), { className: "notice", role: "alert", textContent });
    document.querySelector("#link-notices").replaceChildren(...messages.map(createNotice));
  };
  const describeFallback = (parameter, value) =>
    `The link asks for ${parameter} “${value.slice(0, 60)}”, which is not available here. The default is shown.`;

  // Copies the opened URL's parameters into the state of `tab`, as strings. See links.py.
  const applyLink = (tab) => {
    const link = [...openedParameters].filter(([parameter]) => Object.hasOwn(tab.linkedKeys, parameter));
    if (!link.length) return;
    const overrides = Object.fromEntries(link.map(([parameter, value]) => [tab.linkedKeys[parameter], value]));
    const changedKeys = Object.keys(overrides).filter((key) => overrides[key] !== tab.state[key]);
    Object.assign(tab.state, ...changedKeys.map((key) => tab.resets[key]), tab.resets.picture, overrides);
    if ("picture" in overrides) imageSource = tab;
    tab.state.is_attribute_selected = "attribute" in overrides;
    tab.openedLink = link;
    tab.number += 1;
  };

  const updateUrl = () => {
    const tab = getTab(activeName);
    if ((tab.isLinkTarget && openedParameters.size > 1) || tab.openedLink) return; // The opened URL is not rendered yet.
    const parameters = new URLSearchParams([
      ["tab", activeName],
      ...Object.entries(tab.link ?? {}).filter(([, value]) => value),
      ...[...openedParameters].filter(([parameter]) => parameter.startsWith("__")), // Gradio's own.
    ]);
    const queryString = `?${parameters}`.replaceAll("%2C", ",");
    if (queryString === location.search) return; // Safari limits the rate of replaceState.
    history.replaceState(history.state, "", queryString);
    // A Space is an iframe, whose parent copies this message to the address bar.
    if (window.parent !== window) window.parent.postMessage({ queryString }, "https://huggingface.co");
  };

  // Copies the image and person of `imageSource` to `tab`.
  const applySharedImage = (tab) => {
    const source = imageSource;
    if (!source || source === tab || source.uploadToken || !("picture" in tab.state)) return;
    const isChanged = (key) => JSON.stringify(tab.state[key] ?? null) !== JSON.stringify(source.state[key] ?? null);
    const { picture, person_box = null } = source.state;
    if (isChanged("picture")) applyOverrides(tab, { picture, person_box });
    else if (isChanged("person_box")) applyOverrides(tab, { person: 0, person_box });
    imageSource = source;
  };

  // Renders the selected tab if it is not rendered yet, or if the shared image has changed.
  const refreshActiveTab = () => {
    const tab = getTab(activeName);
    if (!tab.trigger || !isLinkOpened) return;
    if (tab.isLinkTarget) applyLink(tab);
    tab.isLinkTarget = false;
    applySharedImage(tab);
    for (const overrides of tab.queuedOverrides.splice(0)) applyOverrides(tab, overrides);
    tab.number ||= 1;
    sendState(activeName);
  };

  const handleTabSelect = (name) => {
    activeName = name;
    if (getTab(name).hasFailed) applyOverrides(getTab(name), {});
    refreshActiveTab();
    if (isLinkOpened) updateUrl();
  };

  const clickTab = (name) => document.querySelector(`[role=tab][data-tab-id="${name}"]`)?.click();

  // Selects the tab of the opened URL. `names` lists the page's tabs, the default first.
  const openLink = (names) => {
    const requestedName = openedParameters.get("tab") ?? activeName ?? names[0];
    const name = names.includes(requestedName) ? requestedName : names[0];
    if (name !== requestedName) showNotices([describeFallback("tab", requestedName)]);
    getTab(name).isLinkTarget = name === requestedName;
    isLinkOpened = true;
    if (name !== names[0]) clickTab(name);
    handleTabSelect(name);
  };

  // Selects the tab `name`, and applies `overrides` to its state.
  const showTab = (name, overrides) => {
    clickTab(name);
    dispatch(name, overrides);
    window.scrollTo(0, 0);
  };

  // An upload is numbered when `file` is selected, not when its transfer completes.
  const uploadFile = async (name, file) => {
    const tab = getTab(name);
    const token = {};
    showNotices([]);
    const key = "clip" in tab.state ? "clip" : "picture";
    applyOverrides(tab, { [key]: tab.state[key] });
    tab.uploadToken = token;
    showProgress(name, { text: `Uploading ${file.name}` });
    sendState(name);
    const source = await tab.upload(file).then(({ path }) => ({ path }), () => ({ failed: file.name }));
    if (tab.uploadToken !== token) return;
    tab.state[key] = source;
    tab.uploadToken = null;
    sendState(name);
    refreshActiveTab();
  };

  // Returns an update for each key in `controls`. The updates are empty if `reply` is stale.
  // `reply` is null if the request was cancelled or failed.
  const handleReply = (name, reply, controls) => {
    const tab = getTab(name);
    const hasReply = reply?.number === tab.sentNumber;
    const isCurrent = hasReply && tab.sentNumber === tab.number;
    // A follow-up must not update a control, which may be open or hold an event not yet emitted.
    const updatesControls = isCurrent && reply.updates_controls;
    tab.isBusy = false;
    if (hasReply) [tab.renderedState, tab.hasFailed] = [reply.shown, reply.has_failed];
    if (isCurrent) {
      const isAttributeKept = reply.state.attribute === tab.state.attribute;
      Object.assign(tab.state, reply.state, { open: null }, !isAttributeKept && { is_attribute_selected: false });
      if (reply.file || !reply.progress) tab.state.download = false;
      tab.isPolling = Boolean(reply.progress);
      showProgress(name, reply.progress);
      const fallbacks = tab.openedLink?.filter(([parameter, value]) => reply.link[parameter] !== value);
      if (fallbacks) showNotices(fallbacks.map((entry) => describeFallback(...entry)));
      [tab.link, tab.openedLink] = [reply.link, null];
      updateUrl();
      if (tab === imageSource && name !== activeName) refreshActiveTab();
      if (reply.file) Object.assign(document.createElement("a"), reply.file).click();
      if (reply.compare) showTab("compare", reply.compare);
      if (reply.needs_follow_up) tab.followUpNumber = ++tab.number;
      const download = !tab.state.download && tab.queuedDownloads.shift();
      if (download) applyOverrides(tab, { download });
    } else if (tab.isPolling && tab.sentNumber === tab.number) {
      // A poll failed, for example while the device was offline.
      setTimeout(() => dispatch(name), RETRY_MILLISECONDS);
    }
    setTimeout(() => sendState(name));
    return controls.map((key) => {
      const update = { __type__: "update", ...(updatesControls ? reply.controls[key] : {}) };
      if (editedInput?.closest(`#${name}-${key}`)) delete update.value;
      return update;
    });
  };

  const attach = (name, config) => {
    const tab = getTab(name);
    Object.assign(tab, config, tab.state && { state: tab.state });
    setTimeout(refreshActiveTab);
  };

  // Files are intercepted here, because Gradio's upload box rejects a second file while it is busy,
  // and any file whose MIME type the browser does not know, such as HEIC on most systems.
  const findUploadBox = () => [...document.querySelectorAll(".photo, .clip")].find((box) => box.offsetParent);
  const interceptFile = (event, file) => {
    if (!file || !findUploadBox()) return;
    event.preventDefault();
    event.stopPropagation();
    uploadFile(getTabName(findUploadBox()), file);
  };
  const isFileInput = (target) => target.matches?.(":is(.photo, .clip) input[type=file]");
  const listeners = {
    click: ({ target }) => {
      if (isFileInput(target) && target.closest(".photo")) target.accept = "image/*,.heic,.heif,.hif,.avif";
      if (target.dataset?.evidence) showTab("evidence", JSON.parse(target.dataset.evidence));
      const overrides = target.closest?.("[data-overrides]")?.dataset.overrides;
      if (overrides) dispatch(getTabName(target), JSON.parse(overrides));
    },
    input: ({ target }) => (editedInput = target.type === "number" ? target : null),
    pointerdown: ({ target }) => (editedInput = target === editedInput ? target : null),
    focusout: () => (editedInput = null),
    change: (event) => {
      if (!isFileInput(event.target)) return;
      interceptFile(event, event.target.files[0]);
      event.target.value = "";
    },
    drop: (event) => event.target.closest(".photo, .clip") && interceptFile(event, event.dataTransfer.files[0]),
    paste: (event) => interceptFile(event, event.clipboardData.files[0]),
    // A dropdown reopens on any key, even after Tab has moved the focus, and a scrollable list
    // would receive the focus itself.
    keydown: (event) => {
      if (event.key !== "Tab" || event.target.role !== "combobox") return;
      event.stopPropagation();
      for (const { parentElement: list } of document.querySelectorAll("[role=listbox]")) {
        list.inert = true;
        setTimeout(() => (list.inert = false));
      }
    },
  };
  for (const [name, listener] of Object.entries(listeners)) {
    document.addEventListener(name, listener, true);
  }

  return { dispatch, attach, handleReply, handleTabSelect, openLink, getState: (name) => getTab(name).state };
})();
