"""What a finished flow run left on the Prefect server."""

from prefect.client.schemas.filters import FlowRunFilter, LogFilter, LogFilterFlowRunId

from prefect_hpcdask import read_run_record


class Run:
    def __init__(self, api, state):
        self.api = api
        self.state = state
        self.id = state.state_details.flow_run_id

    def result(self):
        return self.state.result()

    @property
    def summary(self):
        return read_run_record(self.id)["summary"]

    def task_runs(self):
        """By name. The runner waits for the server to record them, so there is no need to poll."""
        runs = []
        wanted = FlowRunFilter(id={"any_": [self.id]})
        while page := self.api.read_task_runs(flow_run_filter=wanted, offset=len(runs), limit=200):
            runs += page
        return {run.name: run for run in runs}

    def states(self):
        return {name: run.state.name for name, run in self.task_runs().items()}

    def logs(self):
        logs = []
        wanted = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[self.id]))
        while page := self.api.read_logs(wanted, offset=len(logs), limit=200):
            logs += page
        return logs

    def logged(self, text):
        return [log for log in self.logs() if text in log.message]
