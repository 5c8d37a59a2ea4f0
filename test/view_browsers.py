"""One interface to a browser window: Chromium through Playwright, or Firefox through Selenium and geckodriver.

STIR_TEST_BROWSER selects `chromium` (the default) or `firefox`.
"""

import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BROWSER_NAME = os.environ.get("STIR_TEST_BROWSER", "chromium")
CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
IS_BROWSER_MISSING = BROWSER_NAME == "chromium" and not CHROMIUM_PATH
TIMEOUT_SECONDS = float(os.environ.get("STIR_TEST_BROWSER_TIMEOUT", 90))
WINDOW_SIZE = (1280, 720)
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}
RECORD_ERRORS_SCRIPT = """() => {
    window.errors = [];
    addEventListener("error", (event) => errors.push(event.message));
    addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
    addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));
}"""
# Scrolls to the element, and returns its centre if a click there reaches it.
GET_CLICK_POSITION_SCRIPT = """([selector, index]) => {
    const element = document.querySelectorAll(selector)[index];
    if (!element?.checkVisibility()) return null;
    element.scrollIntoView({ block: "nearest" });
    const { x, y, width, height } = element.getClientRects()[0];
    const position = [Math.round(x + width / 2), Math.round(y + height / 2)];
    return element.contains(document.elementFromPoint(...position)) ? position : null;
}"""

Position = Sequence[float]


def wait_until[T](get_value: Callable[[], T], describe_failure: Callable[[], object] = lambda: "") -> T:
    """Return the first true value of `get_value`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"timeout: {describe_failure()}"
        time.sleep(0.03)
    return value


class Window(ABC):
    """Input goes through the browser's own event dispatch, as a user's does."""

    @abstractmethod
    def open_url(self, url: str) -> None: ...

    @abstractmethod
    def reload(self) -> None: ...

    @abstractmethod
    def evaluate(self, function: str, argument: Any = None) -> Any: ...

    @abstractmethod
    def move_mouse(self, position: Position) -> None: ...

    @abstractmethod
    def set_mouse_button(self, is_down: bool) -> None: ...

    @abstractmethod
    def click_at(self, position: Position, click_count: int = 1) -> None: ...

    @abstractmethod
    def scroll_at(self, position: Position, delta: int) -> None: ...

    @abstractmethod
    def press_keys(self, keys: str) -> None:
        """`keys` are separated by spaces, as in "Control+a Enter"."""

    @abstractmethod
    def type_text(self, text: str) -> None: ...

    @abstractmethod
    def download_file(self, selector: str) -> Path: ...

    @abstractmethod
    def resize(self, width: int, height: int) -> None: ...

    @abstractmethod
    def save_screenshot(self, path: Path) -> None: ...

    @abstractmethod
    def open_window(self) -> "Window":
        """The new window shares this one's localStorage."""

    @abstractmethod
    def pop_errors(self) -> list[Any]:
        """Return the uncaught errors since the last call."""

    @abstractmethod
    def close(self) -> None: ...

    def wait_for_click_position(self, selector: str, index: int = 0) -> Position:
        return wait_until(lambda: self.evaluate(GET_CLICK_POSITION_SCRIPT, [selector, index]), lambda: selector)

    def click(self, selector: str, index: int = 0, click_count: int = 1) -> None:
        self.click_at(self.wait_for_click_position(selector, index), click_count)

    def drag(self, start: Position, end: Position) -> None:
        self.move_mouse(start)
        self.set_mouse_button(True)
        self.move_mouse([(first + second) / 2 for first, second in zip(start, end, strict=True)])
        self.move_mouse(end)
        self.set_mouse_button(False)

    def fill_input(self, selector: str, text: str, index: int = 0) -> None:
        self.click(selector, index)
        self.press_keys("Control+a Backspace")
        self.type_text(text)

    def get_properties(self, selector: str, name: str = "textContent") -> list[Any]:
        """Return the property `name` of each visible element that matches `selector`."""
        function = """([selector, name]) => [...document.querySelectorAll(selector)]
            .filter((element) => element.checkVisibility()).map((element) => element[name])"""
        return self.evaluate(function, [selector, name])

    def get_text(self, selector: str) -> str:
        return "\n".join(self.get_properties(selector))

    def wait_for_text(self, selector: str, text: str) -> None:
        wait_until(lambda: text in self.get_text(selector), lambda: (selector, text, self.get_text(selector)))

    def wait_for_element(self, selector: str) -> None:
        wait_until(lambda: self.get_properties(selector, "tagName"), lambda: selector)


class ChromiumWindow(Window):
    def __init__(self, context: Any) -> None:
        self._page = context.new_page()
        self._errors = []
        self._page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        self._page.on("pageerror", lambda error: self._errors.append(error))
        self._page.on("request", lambda request: "://127.0.0.1:" in request.url or self._errors.append(request.url))
        self._page.on("dialog", self._handle_dialog)

    def _handle_dialog(self, dialog: Any) -> None:
        if dialog.type != "beforeunload":
            self._errors.append(dialog.message)
        dialog.accept()

    def open_url(self, url: str) -> None:
        self._page.goto(url)

    def reload(self) -> None:
        self._page.reload()

    def evaluate(self, function: str, argument: Any = None) -> Any:
        from playwright.sync_api import Error

        try:
            return self._page.evaluate(function, argument)
        except Error as error:
            if "context was destroyed" not in error.message:  # the page navigated by itself
                raise
            return self._page.evaluate(function, argument)

    def move_mouse(self, position: Position) -> None:
        self._page.mouse.move(*position)

    def set_mouse_button(self, is_down: bool) -> None:
        (self._page.mouse.down if is_down else self._page.mouse.up)()

    def click_at(self, position: Position, click_count: int = 1) -> None:
        self._page.mouse.click(*position, click_count=click_count)

    def scroll_at(self, position: Position, delta: int) -> None:
        self.move_mouse(position)
        self._page.mouse.wheel(0, delta)

    def press_keys(self, keys: str) -> None:
        for key in keys.split():
            self._page.keyboard.press(key)

    def type_text(self, text: str) -> None:
        self._page.keyboard.type(text)

    def download_file(self, selector: str) -> Path:
        with self._page.expect_download() as download:
            self.click(selector)
        return download.value.path()

    def resize(self, width: int, height: int) -> None:
        self._page.set_viewport_size({"width": width, "height": height})

    def save_screenshot(self, path: Path) -> None:
        self._page.screenshot(path=path)

    def open_window(self) -> Window:
        return ChromiumWindow(self._page.context)

    def pop_errors(self) -> list[Any]:
        errors = self._errors
        self._errors = []
        return errors

    def close(self) -> None:
        self._page.close()


class FirefoxWindow(Window):
    def __init__(self, driver: Any, download_directory: Path) -> None:
        self._shared_driver = driver
        self._download_directory = download_directory
        self._errors = []
        driver.switch_to.window(driver.window_handles[0])
        driver.switch_to.new_window("window")
        self._handle = driver.current_window_handle
        self.resize(*WINDOW_SIZE)

    @property
    def _driver(self) -> Any:
        if self._shared_driver.current_window_handle != self._handle:
            self._shared_driver.switch_to.window(self._handle)
        return self._shared_driver

    def _perform_actions(self, device: str, actions: list[dict[str, Any]]) -> None:
        self._driver.execute("actions", {"actions": [{"type": device, "id": device, "actions": actions}]})

    def _collect_errors(self) -> None:
        self._errors += self.evaluate("() => window.errors?.splice(0) ?? []")

    def open_url(self, url: str) -> None:
        self._collect_errors()
        self._driver.get(url)
        self.evaluate(RECORD_ERRORS_SCRIPT)

    def reload(self) -> None:
        self._collect_errors()
        self._driver.refresh()
        self.evaluate(RECORD_ERRORS_SCRIPT)

    def evaluate(self, function: str, argument: Any = None) -> Any:
        return self._driver.execute_script(f"return ({function})(arguments[0])", argument)

    def move_mouse(self, position: Position) -> None:
        self._perform_actions("pointer", [{"type": "pointerMove", "x": position[0], "y": position[1]}])

    def set_mouse_button(self, is_down: bool) -> None:
        self._perform_actions("pointer", [{"type": "pointerDown" if is_down else "pointerUp", "button": 0}])

    def click_at(self, position: Position, click_count: int = 1) -> None:
        self._driver.execute("clearActionState")  # resets the click count
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self._perform_actions(
            "pointer", [{"type": "pointerMove", "x": position[0], "y": position[1]}, *click * click_count]
        )

    def scroll_at(self, position: Position, delta: int) -> None:
        x, y = map(round, position)
        self._perform_actions("wheel", [{"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": delta}])

    def _press_chords(self, chords: list[list[str]]) -> None:
        events = [
            (name, key)
            for chord in chords
            for name, keys in (("keyDown", chord), ("keyUp", chord[::-1]))
            for key in keys
        ]
        self._perform_actions("key", [{"type": name, "value": key} for name, key in events])

    def press_keys(self, keys: str) -> None:
        from selenium.webdriver import Keys

        codes = {name.replace("_", ""): code for name, code in vars(Keys).items()}
        chords = [chord.split("+") if len(chord) > 1 else [chord] for chord in keys.split()]
        self._press_chords([[codes[key.upper()] if len(key) > 1 else key for key in chord] for chord in chords])

    def type_text(self, text: str) -> None:
        self._press_chords([[character] for character in text])

    def download_file(self, selector: str) -> Path:
        def find_complete_file() -> Path | None:
            paths = list(set(self._download_directory.iterdir()) - existing_paths)
            return paths[0] if len(paths) == 1 and paths[0].suffix != ".part" and paths[0].stat().st_size else None

        existing_paths = set(self._download_directory.iterdir())
        self.click(selector)
        return wait_until(find_complete_file)

    def resize(self, width: int, height: int) -> None:
        margins = self.evaluate("() => [outerWidth - innerWidth, outerHeight - innerHeight]")
        self._driver.set_window_size(width + margins[0], height + margins[1])
        wait_until(lambda: self.evaluate("() => [innerWidth, innerHeight]") == [width, height])

    def save_screenshot(self, path: Path) -> None:
        self._driver.save_screenshot(str(path))

    def open_window(self) -> Window:
        return FirefoxWindow(self._shared_driver, self._download_directory)

    def pop_errors(self) -> list[Any]:
        self._collect_errors()
        errors = self._errors
        self._errors = []
        return errors

    def close(self) -> None:
        self._driver.close()
        self._shared_driver.switch_to.window(self._shared_driver.window_handles[0])


@contextmanager
def launch_chromium() -> Iterator[Window]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_ARGUMENTS)
        context = browser.new_context(viewport={"width": WINDOW_SIZE[0], "height": WINDOW_SIZE[1]})
        yield ChromiumWindow(context)
        browser.close()


@contextmanager
def launch_firefox() -> Iterator[Window]:
    from selenium import webdriver

    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    geckodriver = shutil.which("geckodriver")
    assert firefox, "STIR_TEST_BROWSER=firefox needs firefox on PATH"
    assert geckodriver, "STIR_TEST_BROWSER=firefox needs geckodriver on PATH"
    with tempfile.TemporaryDirectory() as download_directory:
        options = webdriver.FirefoxOptions()
        options.binary_location = firefox
        options.add_argument("-headless")
        for name, value in (FIREFOX_PREFERENCES | {"browser.download.dir": download_directory}).items():
            options.set_preference(name, value)
        screen = {"MOZ_HEADLESS_WIDTH": "2560", "MOZ_HEADLESS_HEIGHT": "1440"}
        with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver, env=os.environ | screen)) as driver:
            yield FirefoxWindow(driver, Path(download_directory))


launch_browser = {"chromium": launch_chromium, "firefox": launch_firefox}[BROWSER_NAME]
