import { render } from "preact";
import { App } from "./app.js";

// The document has this script twice. The first copy to run takes the placeholder away.
const placeholder = document.getElementById("unstarted");
placeholder?.remove();
if (placeholder) render(<App />, document.body.appendChild(document.createElement("div")));
