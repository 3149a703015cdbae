"""The pages that a study's links open, as a real browser shows them."""

import re
from urllib.parse import urlsplit

import pytest
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.end_to_end.browser import browser
from tests.end_to_end.servers import mlflow_server
from tests.processes import lightning
from tests.records import mlflow_runs
from tests.studies.sweeps import LR, SWEEP, write

pytestmark = pytest.mark.slow

MARKUP = "<b>slow</b> | *a* & [b](c) :smile:"
# More steps than MLflow plots of one metric, and validations at steps that its thinning drops.
BASE = {"trainer.logger": None, "trainer.max_steps": 400, "trainer.log_every_n_steps": 1}
BASE |= {"validate_every": 67, "data.batch_size": 2, "data.seq_len": 16, "data.val_max_bytes": 200}
BASE |= {"sample_prompts": ["import os"], "sample_tokens": 2}


class Pages:
    def __init__(self, driver, server):
        self.driver, self._server = driver, server

    def open(self, link):
        address = f"{self._server.uri}/#{urlsplit(link).fragment}"
        assert urlsplit(address).hostname == "127.0.0.1"
        self.driver.get("about:blank")
        self.driver.get(address)

    def wait(self, condition):
        waiting = WebDriverWait(
            self.driver, 90, ignored_exceptions=[StaleElementReferenceException]
        )
        return waiting.until(lambda _: condition())

    def find(self, selector, by=By.CSS_SELECTOR):
        return self.wait(lambda: self.driver.find_elements(by, selector))

    def column(self, name):
        """The texts of a column of the list, from the top."""

        def read():
            cells = self.driver.find_elements(By.CSS_SELECTOR, f'.ag-cell[col-id="{name}"]')
            texts = [cell.text for cell in sorted(cells, key=lambda cell: cell.location["y"])]
            return all(texts) and texts

        return self.wait(read)

    def with_text(self, text):
        return self.find(f'//*[normalize-space(text())="{text}"]', By.XPATH)[0]


def test_the_links_of_a_study_answer_its_question(store):
    with browser(2600, 1200) as driver, mlflow_server() as server:
        write([1, 2], BASE, variants={MARKUP: {LR: 1e-4}, "fast": {LR: 0.01}})
        list_link, study_link = re.findall(r"http://\S+", lightning(*SWEEP).stderr)[-2:]
        _, (study, *runs) = mlflow_runs()
        assert study.info.end_time >= max(run.info.end_time for run in runs)
        assert study.data.metrics["study/runs_finished"] == 4
        pages = Pages(driver, server)

        pages.open(list_link)
        losses = [float(text) for text in pages.column("metrics.`val/loss`")]
        assert losses == sorted(run.data.metrics["val/loss"] for run in runs)
        assert pages.column(f"params.`{LR}`") == ["0.01", "0.01", "0.0001", "0.0001"]
        assert set(pages.column("attributes.`Source`")) == {"lightning fit"}
        assert all("python-stdlib" in text for text in pages.column("attributes.`Dataset`"))

        pages.find("label:has(input[value=CHART])")[0].click()
        script = """return (document.querySelector('.js-plotly-plot')?.data ?? [])
            .filter(line => line.mode == 'lines+markers')
            .map(line => [line.x, line.y.at(-1), line.marker.color])"""
        lines = pages.wait(lambda: len(found := driver.execute_script(script)) == 4 and found)
        tokens = [32 * step for step in (*range(67, 400, 67), 400)]
        assert [line[:2] for line in lines] == [[tokens, loss] for loss in losses]
        colours = [line[2] for line in lines]
        assert colours[0] == colours[1] != colours[2] == colours[3]

        pages.open(study_link)
        pages.with_text("Show more").click()
        names = pages.find("//td[1]", By.XPATH)
        assert {MARKUP, "fast"} <= {cell.text.strip() for cell in names}
        curves = pages.with_text("Their curves").get_property("href")
        assert curves == f"{server.uri}/#{urlsplit(list_link).fragment}&compareRunsMode=CHART"
        (plot,) = pages.find('img[src*="plot.png"]')
        pages.wait(lambda: plot.get_property("naturalWidth") > 100)

        run = f"#/experiments/1/runs/{runs[0].info.run_id}"
        pages.open(f"{run}/artifacts/tables/samples-step-0000400.json")
        pages.find('//*[@role="cell"][contains(., "import os")]', By.XPATH)

        ids = ",".join(f'"{run.info.run_id}"' for run in runs)
        pages.open(f'#/compare-runs?runs=[{ids}]&experiments=["1"]')
        axes = pages.wait(lambda: [title.text for title in pages.find(".axis-title")])
        assert axes[-1] == "val/loss"
