"""The system's Chromium and Firefox, headless, driven as a user drives them. Neither can reach another host."""

import base64
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

GECKODRIVER = Path(__file__).parents[2] / "build/geckodriver"
PATIENCE_SECONDS = 120  # only guards against a hang

_NOTE_FAULTS = """
    window.faults = [];
    addEventListener("error", (event) => faults.push(event.message));
    addEventListener("unhandledrejection", (event) => faults.push(`${event.reason}`));
    addEventListener("securitypolicyviolation", (event) => faults.push(event.violatedDirective));
"""
_IS_IN_REACH = """
    const [element] = arguments;
    const box = element.getBoundingClientRect();
    const isOnScreen = box.top >= 0 && box.left >= 0 && box.bottom <= innerHeight && box.right <= innerWidth;
    return isOnScreen && element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
"""
# WebDriver cannot drag from the desktop, so the file comes through a field of its own.
_DROP = """
    const [target, source] = arguments;
    const dataTransfer = new DataTransfer();
    for (const file of source.files) dataTransfer.items.add(file);
    source.remove();
    target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
"""
_COPY = """
    const [encoded] = arguments;
    const picture = new Blob([Uint8Array.from(atob(encoded), (byte) => byte.charCodeAt())], { type: "image/png" });
    return navigator.clipboard.write([new ClipboardItem({ "image/png": picture })]);
"""


def _program(names, remedy, folder=None):
    """Its path. Without one, Selenium would download the program."""
    paths = (shutil.which(name) or shutil.which(name, path=folder) for name in names)
    path = next(filter(None, paths), None)
    assert path, f"no {names[0]}; run: {remedy}"
    return path


def _chromium(downloads):
    remedy = "apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = _program(["chromium"], remedy)
    options.enable_bidi = True
    flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--no-proxy-server"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    for flag in (*flags, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(flag)
    allowed = {"profile.default_content_setting_values.automatic_downloads": 1}
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)} | allowed)
    return webdriver.Chrome(options, webdriver.ChromeService(_program(["chromedriver"], remedy)))


def _firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location = _program(["firefox-esr", "firefox"], "apt-get install firefox-esr")
    options.enable_bidi = True
    options.add_argument("-headless")
    preferences = {
        "network.dns.disabled": True,
        "network.proxy.type": 0,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "datareporting.policy.dataSubmissionEnabled": False,
        "toolkit.telemetry.enabled": False,
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
    }
    for name, value in preferences.items():
        options.set_preference(name, value)
    remedy = f"micromamba create -y -p {GECKODRIVER} -c conda-forge geckodriver"
    return webdriver.Firefox(options, webdriver.FirefoxService(_program(["geckodriver"], remedy, GECKODRIVER / "bin")))


class Browser:
    """Elements are named by CSS selectors, and each action waits for its element."""

    def __init__(self, name, downloads):
        self.driver = {"chromium": _chromium, "firefox": _firefox}[name](downloads)
        self._downloads = downloads
        self._faults = []

    def open(self, url):
        self._faults += self.run("return window.faults ?? []")
        self.driver.get(url)
        self.run(_NOTE_FAULTS)

    def reload(self):
        self.open(self.driver.current_url)

    def leave(self):
        """What the pages threw, and what they tried that their policy forbids."""
        self.run("localStorage.clear(); sessionStorage.clear()")
        self.open("about:blank")
        faults, self._faults = self._faults, []
        return faults

    def resize(self, width, height):
        size = dict(width=width, height=height)
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def wait(self, condition):
        absent = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self.driver, PATIENCE_SECONDS, 0.1, absent).until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        return self.wait(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def visible(self, selector):
        """The element, scrolled to where no bar covers it."""
        element = self.wait(lambda: next((each for each in self.all(selector) if each.is_displayed()), None))
        self.run("arguments[0].scrollIntoView({ block: 'center' })", element)
        return element

    def is_in_reach(self, selector):
        return self.run(_IS_IN_REACH, self.find(selector))

    def text(self, selector):
        return self.wait(lambda: [self.find(selector).get_property("textContent")])[0]

    def value(self, selector):
        return self.find(selector).get_property("value")

    def wait_for_text(self, selector, part):
        self.wait(lambda: part in self.text(selector))

    def click(self, selector):
        self.visible(selector).click()

    def type(self, selector, text):
        field = self.visible(selector)
        field.send_keys(Keys.CONTROL, "a")
        field.send_keys(Keys.DELETE, str(text))

    def press(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def select(self, selector, value):
        menu = Select(self.visible(selector))
        next(option for option in menu.options if option.get_property("value") == value).click()

    def choose_files(self, selector, *paths):
        self.find(selector).send_keys("\n".join(map(str, paths)))

    def drop(self, selector, path):
        source = self.run(
            "return document.body.appendChild(Object.assign(document.createElement('input'), {type: 'file'}))"
        )
        source.send_keys(str(path))
        self.run(_DROP, self.find(selector), source)

    def paste(self, selector, png):
        """Pastes a picture from the browser's own clipboard."""
        self.click(selector)  # a page may write to the clipboard only after a gesture
        self.run(_COPY, base64.b64encode(png.read_bytes()).decode())
        self.press(Keys.CONTROL, "v")

    def drag(self, selector, start, end, pointer="mouse"):
        """From one point of an element to another, each as shares of its width and its height."""
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", self.visible(selector))
        start, end = ((int(box["x"] + x * box["width"]), int(box["y"] + y * box["height"])) for x, y in (start, end))
        actions = ActionBuilder(self.driver, mouse=PointerInput(pointer, pointer))
        actions.pointer_action.move_to_location(*start).pointer_down().move_to_location(*end).pointer_up()
        actions.perform()

    def download(self, selector, folder):
        """The file that a link saves, moved to the folder."""

        def finished():
            files = list(self._downloads.iterdir())
            is_whole = len(files) == 1 and files[0].suffix in (".png", ".mp4") and files[0].stat().st_size
            return is_whole and files[0]

        self.click(selector)
        file = self.wait(finished)
        return Path(shutil.move(file, folder / file.name))
