// Joins the page's parts.

import { isAtRisk, withUrls } from "./image_store.js";
import { describeServer, untilLoaded } from "./api.js";
import { Chat, Chats } from "./chats.js";
import { Composer } from "./composer.js";
import { announce, byId, confirmDeleting, setText } from "./dom.js";
import { download } from "./exporting.js";
import { notify, warn, withdraw } from "./notices.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";
import { Turn } from "./turn.js";

const SAVE_MS = 1000; // between saves of a growing reply

const chats = new Chats({
  onFork: () => notify("fork", "Another tab changed this chat too. Both versions are in the list."),
  onImagesSaved: showStorageTrouble,
});
const settings = new Settings(connect);
const sidebar = new Sidebar({ onOpen: openById, onDelete: deleteChat });
const transcript = new Transcript({ onEdit: edit, onRegenerate: regenerate });
const composer = new Composer({ onSend: send, onStop: () => current.turn?.stop() });

let current = chats.find(location.hash.slice(1)) ?? new Chat();
let frame = 0;
let isConnected = false;

function show() {
  cancelAnimationFrame(frame);
  frame = 0;
  const hash = current.messages.length ? `#${current.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || location.pathname + location.search);
  document.title = current.shown.length ? `${current.title} · pyllama` : "pyllama";
  sidebar.show(chats.all, current);
  composer.showBusy(Boolean(current.turn));
  showStorageTrouble();
  transcript.show(current);
}

function showSoon() {
  frame ||= requestAnimationFrame(show);
}

async function downloadUnsaved() {
  const whole = async ({ title, messages }) => ({ title, messages: await withUrls(messages) });
  const unsaved = await Promise.all([...chats.unsaved, ...chats.partlySaved].map(whole));
  download("unsaved-chats.json", JSON.stringify(unsaved, null, 2));
}

function showStorageTrouble() {
  const counted = (count) => (count === 1 ? "1 chat" : `${count} chats`);
  const { unsaved, partlySaved } = chats;
  const lost = [
    ...(unsaved.length ? [counted(unsaved.length)] : []),
    ...(partlySaved.length ? [`images of ${counted(partlySaved.length)}`] : []),
  ];
  if (lost.length) {
    const text = `The browser's storage is full or blocked, so ${lost.join(" and ")} could not be saved.`;
    warn("unsaved", `${text} Deleting old chats makes room.`, { Download: downloadUnsaved });
  } else withdraw("unsaved");
  if (chats.damaged.size) {
    warn("damaged", `${counted(chats.damaged.size)} in the browser's storage cannot be read.`, {
      Download: () => download("damaged-chats.txt", [...chats.damaged.values()].join("\n")),
      Delete: deleteDamaged,
    });
  } else withdraw("damaged");
}

function showLoading() {
  isConnected = false;
  setText(byId("model"), "Loading the model…");
}

function report(error) {
  notify("error", error.message);
  if (error.status === 401) settings.askForKey();
}

async function connect() {
  try {
    await untilLoaded(showLoading);
    const { model, defaults, sees } = await describeServer(settings.values.key);
    setText(byId("model"), model);
    settings.showDefaults(defaults);
    composer.allowImages(sees);
    if (!isConnected) withdraw("error");
    isConnected = true;
  } catch (error) {
    isConnected = false;
    setText(byId("model"), "Not connected");
    report(error);
  }
}

function open(chat) {
  current = chat;
  show();
}

function openById(id) {
  withdraw("error");
  open(chats.find(id) ?? new Chat());
  composer.focus();
}

/** Takes in what other tabs have stored. */
function refresh() {
  settings.refresh();
  chats.refresh();
  open(chats.find(current.id) ?? new Chat());
}

async function deleteChat(id) {
  if (!(await confirmDeleting(`“${chats.find(id).title}”`))) return;
  chats.delete(id);
  refresh();
  byId("new-chat").focus();
}

async function deleteDamaged() {
  if (!(await confirmDeleting("The chats that cannot be read"))) return;
  for (const id of chats.damaged.keys()) chats.delete(id);
  show();
}

/** Asks for a reply to `history`. The chat changes only once one begins; if none does, `giveBack` is called. */
async function ask(history, giveBack) {
  const [chat, turn] = [current, new Turn(history)];
  let [savedAt, failure] = [0, null];
  const save = () => {
    chat.change(turn.messages);
    savedAt = Date.now();
    chats.save(chat);
  };
  const onChunk = () => {
    if (turn.hasReply && Date.now() - savedAt >= SAVE_MS) save();
    showSoon();
  };
  chats.add(Object.assign(chat, { turn, updated: Date.now() }));
  withdraw("error");
  show();
  transcript.follow();
  composer.focus();
  await turn.run(settings.values, { onWait: showLoading, onChunk }).catch((error) => (failure = error));
  if (turn.hasReply) save();
  chat.turn = null;
  const isDeleted = !chats.find(chat.id);
  if (!turn.hasReply && !isDeleted) {
    open(chat);
    giveBack?.();
  }
  refresh();
  if (failure) report(failure);
  else if (!isConnected) connect();
  if (turn.hasReply && chat === current) announce(transcript.lastText);
}

function userMessage({ content, images }) {
  return { role: "user", content, ...(images.length && { pictures: images }) };
}

function send(draft) {
  ask([...current.messages, userMessage(draft)], () => composer.restore(draft));
}

async function edit(at, draft) {
  const hadImages = current.images.length > 0;
  await ask([...current.messages.slice(0, at), userMessage(draft)], () => transcript.edit(at, draft));
  if (hadImages) chats.dropUnusedImages();
}

function regenerate(at) {
  ask(current.messages.slice(0, at));
}

addEventListener("storage", refresh);
addEventListener("hashchange", () => openById(location.hash.slice(1)));
addEventListener("pagehide", () => {
  for (const chat of chats.all) if (chat.turn?.hasReply) chats.save(chat);
});
addEventListener("beforeunload", (event) => {
  const wouldLose = (chat) => chat.isUnsaved || chat.turn?.hasReply === false || chat.images.some(isAtRisk);
  if (composer.hasImages || chats.all.some(wouldLose)) event.preventDefault();
});
show();
composer.focus();
connect();
