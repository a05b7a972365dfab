// Moves the boxes over the Video tab's clip, and keeps its time and the state's moment in sync.
(() => {
  const TOLERANCE_SECONDS = 0.06;
  const getVideo = () => document.querySelector(".clip-scene video");
  const listButtons = () => [...document.querySelectorAll(".clip-scene button")];
  const getState = () => window.softbio.getState("video");
  const dispatch = (overrides) => window.softbio.dispatch("video", overrides);
  // The clip, person and moment of the latest seek.
  let seekKey = null;

  // Returns [x0, y0, x1, y1] in percent, or null outside the track. A row is [time, ...corners].
  const interpolateBox = (button, time) => {
    const rows = (button.rows ??= JSON.parse(button.dataset.boxes));
    if (time < rows[0][0] - TOLERANCE_SECONDS || time > rows.at(-1)[0] + TOLERANCE_SECONDS) return null;
    const [startTime, ...start] = rows.findLast((row) => row[0] <= time) ?? rows[0];
    const [endTime, ...end] = rows.find((row) => row[0] > time) ?? rows.at(-1);
    const fraction = endTime > startTime ? (time - startTime) / (endTime - startTime) : 0;
    return start.map((value, index) => value + fraction * (end[index] - value));
  };

  const drawBoxes = () => {
    for (const [index, button] of listButtons().entries()) {
      const box = interpolateBox(button, getVideo().currentTime);
      button.hidden = !box;
      button.ariaPressed = String(index === Number(getState().person));
      if (box) button.style.inset = `${box[1]}% ${100 - box[2]}% ${100 - box[3]}% ${box[0]}%`;
    }
  };

  const animateBoxes = () => {
    drawBoxes();
    if (getVideo()?.paused === false) requestAnimationFrame(animateBoxes);
  };

  const seekToMoment = () => {
    const video = getVideo();
    if (!video?.readyState) return;
    const { person, moment } = getState();
    const key = `${video.src} ${person} ${moment}`;
    if (key !== seekKey && moment !== null && Math.abs(video.currentTime - moment) > TOLERANCE_SECONDS) {
      video.pause();
      video.currentTime = moment;
    }
    seekKey = key;
    drawBoxes();
  };

  // The heatmaps follow a paused clip, while the selected person is in it.
  const selectPausedMoment = () => {
    const { paused, seeking, currentTime } = getVideo();
    const { person, moment } = getState();
    drawBoxes();
    if (!paused || seeking || moment === null || Math.abs(currentTime - moment) <= TOLERANCE_SECONDS) return;
    if (listButtons()[person]?.hidden === false) dispatch({ moment: currentTime });
  };

  const videoListeners = { loadedmetadata: seekToMoment, play: animateBoxes, pause: selectPausedMoment, seeked: selectPausedMoment };
  for (const [name, listener] of Object.entries(videoListeners)) {
    document.addEventListener(name, ({ target }) => target === getVideo() && listener(), true);
  }
  document.addEventListener("softbio-state", seekToMoment);
  document.addEventListener("click", ({ target, clientX }) => {
    const person = listButtons().indexOf(target.closest?.("button"));
    if (person >= 0) {
      getVideo().pause();
      dispatch({ person, moment: getVideo().currentTime });
    } else if (target.closest?.("#video-chart .nsewdrag")) {
      const { left, width } = target.getBoundingClientRect();
      const [start, end] = target.closest(".js-plotly-plot").layout.xaxis.range;
      dispatch({ moment: start + ((clientX - left) / width) * (end - start) });
      getVideo().scrollIntoView({ behavior: "smooth", block: "nearest" });
    }
  }, true);
})();
