"""The page's HTTP API. An error response is one line of plain text."""

from typing import TYPE_CHECKING, Any

from flask import Flask, Response, abort, request, send_file
from werkzeug.exceptions import Gone, HTTPException, PreconditionFailed

from stir_tracking.errors import StirError
from stir_tracking.sources.grid import generate_grid_points
from stir_tracking.utils.text import parse_json
from stir_tracking.view.application import ViewApplication
from stir_tracking.view.frame_cache import FrameCache
from stir_tracking.view.messages import format_page_message, to_valid_unicode
from stir_tracking.view.store import EditConflictError
from stir_tracking.view.workspace import Workspace

if TYPE_CHECKING:
    from stir_tracking.view.result import PageResult

MAX_CHUNK_FRAME_COUNT = 100


def create_flask_app(application: ViewApplication) -> Flask:
    app = Flask(__name__)
    _add_application_routes(app, application)
    _add_workspace_routes(app, application)

    def handle_os_error(error: OSError) -> Response:
        return _create_error_response(f"{error.filename or application.output_directory}: {error.strerror}", 500)

    app.register_error_handler(OSError, handle_os_error)
    app.register_error_handler(StirError, lambda error: _create_error_response(str(error), 400))
    app.register_error_handler(EditConflictError, lambda error: _create_error_response(str(error), 409))
    app.register_error_handler(HTTPException, lambda error: _create_error_response(error.description, error.code))
    return app


def _add_application_routes(app: Flask, application: ViewApplication) -> None:
    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/shelf")
    def get_listing() -> Any:
        return application.refresh_listing().to_dict() if application.has_listing else abort(404)

    @app.get("/recordings")
    def get_open_recording() -> Any:
        workspace = application.workspace
        metadata = workspace.recording.to_dict() | {"key": workspace.key} if workspace else None
        return {"recording": metadata, "has_shelf": application.has_listing}

    @app.post("/recordings")
    def open_recording() -> Any:
        listing = application.listing or abort(404)
        application.open_recording(listing.parse_form(_read_request_body(), application.default_source))
        return {}


def _add_workspace_routes(app: Flask, application: ViewApplication) -> None:
    def require_workspace(key: str) -> Workspace:
        workspace = application.workspace
        if workspace is None or workspace.key != key:
            raise Gone("Another recording is open now: reload this page.")
        return workspace

    def require_frame_cache(key: str, number: int) -> FrameCache:
        recording = require_workspace(key).recording
        return recording.frame_cache if number in recording.stamps else abort(404, f"There is no frame {number}.")

    def require_result(key: str) -> "PageResult":
        workspace = require_workspace(key)
        result = workspace.load_result() or abort(404)
        if request.args.get("revision", workspace.result_revision) != workspace.result_revision:
            raise PreconditionFailed("A later run has replaced this result.")
        return result

    @app.get("/recordings/<key>/frames/<int:number>.jpg")
    def get_image(key: str, number: int) -> Response:
        return Response(require_frame_cache(key, number).get_jpeg(number), mimetype="image/jpeg")

    @app.get("/recordings/<key>/frames/<int:number>/near")
    def get_nearest_available_frame(key: str, number: int) -> Any:
        return {"frame": require_frame_cache(key, number).find_nearest_available(number)}

    @app.get("/recordings/<key>/frames/<int:number>/grid")
    def get_grid(key: str, number: int) -> Any:
        image = require_frame_cache(key, number).read_frame(number).left
        try:
            return generate_grid_points(image).tolist()
        except StirError:
            raise StirError(f"Frame {number} is too dark for a grid: select another frame, or add points.") from None

    @app.get("/recordings/<key>/work")
    def get_annotations(key: str) -> Any:
        workspace = require_workspace(key)
        snapshot = workspace.store.snapshot
        return {"work": snapshot.document, "revision": snapshot.revision, "saved": workspace.compute_status()}

    @app.put("/recordings/<key>/work")
    def save_annotations(key: str) -> Any:
        body = _read_request_body()
        if not isinstance(body.get("revision"), str) or not isinstance(body.get("follows"), list):
            raise StirError('the request needs a string "revision" and a list "follows" of base revisions')
        workspace = require_workspace(key)
        workspace.store.save_document(body.get("work"), body["revision"], body["follows"])
        return workspace.compute_status()

    @app.get("/recordings/<key>/status")
    def get_status(key: str) -> Any:
        workspace = require_workspace(key)
        # The task is read first, so that a finished task is never returned with the previous result_revision.
        task_status = workspace.task.status if workspace.task else None
        return {
            "task": task_status,
            "revision": workspace.store.snapshot.revision,
            "result_revision": workspace.result_revision,
        }

    @app.post("/recordings/<key>/task")
    def start_task(key: str) -> Any:
        return require_workspace(key).start_task(_read_request_body().get("kind")).status

    @app.route("/recordings/<key>/task", methods=["GET", "DELETE"])
    def get_or_cancel_task(key: str) -> Any:
        task = require_workspace(key).task or abort(404)
        if request.method == "DELETE":
            task.cancel()
        return task.status

    @app.get("/recordings/<key>/outcome")
    def get_result_metadata(key: str) -> Any:
        workspace = require_workspace(key)
        revision = workspace.result_revision
        result = workspace.load_result()
        return {"result": result.to_dict() | {"revision": revision} if result else None}

    @app.get("/recordings/<key>/result/frames/<int:first>-<int:last>")
    def get_tracks(key: str, first: int, last: int) -> Any:
        result = require_result(key)
        return {number: result.get_tracks(number) for number in range(first, last + 1)[:MAX_CHUNK_FRAME_COUNT]}

    @app.get("/recordings/<key>/result/curves/<int:plot_index>")
    def get_curves(key: str, plot_index: int) -> Any:
        return require_result(key).get_curves(plot_index, request.args.getlist("key"))

    @app.get("/recordings/<key>/files/<path:name>")
    def download_file(key: str, name: str) -> Response:
        workspace = require_workspace(key)
        if name not in workspace.list_downloads():
            abort(404)
        return send_file(workspace.directory / name, as_attachment=True)


def _create_error_response(message: str, status: int) -> Response:
    return Response(format_page_message(to_valid_unicode(message)), status, mimetype="text/plain")


def _read_request_body() -> dict[str, Any]:
    body = parse_json(request.get_data(as_text=True), "the request") if request.is_json else None
    if not isinstance(body, dict):
        raise StirError("the request must be a JSON object")
    return body
