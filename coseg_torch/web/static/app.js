// Starts the page. Each module subscribes to the state when it is imported.
import "./navigation.js";
import "./tabs.js";
import "./video_details.js";
import "./viewer.js";
import "./zoom.js";
import "./caption.js";
import "./timeline.js";
import "./shot_strip.js";
import "./source_list.js";
import "./notices.js";
import "./run_status.js";
import "./export_dialog.js";
import "./keyboard.js";
import { pollServer } from "./sync.js";

pollServer();
