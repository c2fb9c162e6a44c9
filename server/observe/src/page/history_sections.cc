// What the coordinator's history tells: of a job that runs, and as the post-mortem of one that
// ended.

#include <ranges>
#include <vector>

#include "gradcoord/core/text.h"
#include "page/findings.h"
#include "page/sections.h"

namespace gradcoord::observe {
namespace {

using Step = v1::JobHistory::Step;

constexpr size_t kEndedRows = 10;

Html Section(std::string_view id, const std::string& title, const Html& headings,
             const Html& rows) {
  return Html("<section id='{}'><h2>{}</h2><div class='card'>{}</div></section>", id, title,
              Table(headings, rows));
}

std::string Place(const v1::Origin& origin) {
  if (origin.place() == v1::Origin::PLACE_UNSPECIFIED) return "not seen before the sum";
  return origin.place() == v1::Origin::PLACE_ACTIVATIONS ? "a stage's output"
                                                         : WordOf(origin.place());
}

Html LastSteps(const v1::JobHistory& history) {
  if (history.steps().empty()) return {};
  Html rows;
  for (const Step& step : history.steps() | std::views::reverse) {
    rows.Add(
        "<tr><td class='number'>{}</td><td class='number'>{}</td><td class='number'>{}</td>"
        "<td class='number'>{}</td><td class='rest'>{}</td></tr>",
        Grouped(step.number()), step.epoch(), step.has_loss() ? Rounded(step.loss()) : "",
        Rounded(step.norm()),
        step.has_origin() ? Html("<span class='dot bad'>not finite</span>") : Html{});
  }
  const Html headings(
      "<th class='number'>Step</th><th class='number'>Epoch</th><th class='number'>Loss</th>"
      "<th class='number'>Gradient norm</th><th></th>");
  return Section("steps", "Last steps", headings, rows);
}

std::string EndedAgo(const v1::JobStatus& job) { return Ago(Milliseconds(job.ended_ms_ago())); }

Html EndedRow(const v1::JobStatus& job) {
  const Findings findings = FindingsOfEnded(job);
  const auto& steps = job.history().steps();
  return Html(
      "<tr><td class='name'><a href='{}'>{}</a>{}</td><td>{}</td><td class='number wide'>{}</td>"
      "<td class='number wide'>{}</td><td class='number'>{}</td></tr>",
      Link({job.name()}), job.name(), Summary(findings), Badge(findings), Grouped(job.world_size()),
      steps.empty() ? "" : Grouped(steps.rbegin()->number()), EndedAgo(job));
}

}  // namespace

Html NonfiniteSection(const v1::JobHistory& history) {
  if (history.nonfinite().empty()) return {};
  Html rows;
  for (const Step& step : history.nonfinite() | std::views::reverse) {
    const v1::Origin& origin = step.origin();
    rows.Add(
        "<tr><td class='number'>{}</td><td class='name'>{}</td><td class='number'>{}</td>"
        "<td>{}</td><td class='name'>{}</td></tr>",
        Grouped(step.number()),
        FormatRanks(Span(origin.ranks())) +
            (origin.ranks_size() == 1 ? " (" + step.origin_host() + ")" : ""),
        origin.has_microbatch() ? Grouped(origin.microbatch()) : "", Place(origin),
        origin.parameter());
  }
  std::string title = "Non-finite steps";
  if (std::cmp_greater(history.nonfinite_steps(), history.nonfinite_size())) {
    title += ": the first and the last of " + Grouped(history.nonfinite_steps());
  }
  const Html headings(
      "<th class='number'>Step</th><th>Origin</th><th class='number'>Microbatch</th>"
      "<th>First in</th><th>Parameter</th>");
  return Section("nonfinite", title, headings, rows);
}

Html EpochsSection(const v1::JobHistory& history) {
  if (history.epochs_size() < 2) return {};
  Html rows;
  for (const v1::JobHistory::Epoch& epoch : history.epochs() | std::views::reverse) {
    rows.Add(
        "<tr><td class='number'>{}</td><td class='number'>{}</td><td class='number'>{}</td>"
        "<td class='name rest'>{}</td></tr>",
        epoch.number(), Grouped(epoch.world_size()),
        epoch.has_first_step() ? Grouped(epoch.first_step()) + " to " + Grouped(epoch.last_step())
                               : "none",
        epoch.failure().message());
  }
  const Html headings(
      "<th class='number'>Epoch</th><th class='number'>Ranks</th><th class='number'>Steps</th>"
      "<th>Failure</th>");
  return Section("epochs", "Epochs", headings, rows);
}

Html PostMortem(const v1::JobStatus& job) {
  const Html notes("<span>ended {}</span>", EndedAgo(job));
  return Html("<section id='job'>{}</section>{}{}{}", JobHeading(job, FindingsOfEnded(job), notes),
              NonfiniteSection(job.history()), EpochsSection(job.history()),
              LastSteps(job.history()));
}

Html EndedList(const View& view, const Query& query) {
  std::vector<const v1::JobStatus*> listed;
  for (const v1::JobStatus* job : view.ended) {
    if (Matches(query, job->name())) listed.push_back(job);
  }
  const Html headings(
      "<th>Job</th><th>Outcome</th><th class='number wide'>Ranks</th>"
      "<th class='number wide'>Last step</th><th class='number'>Ended</th>");
  const auto row = [&](size_t i) { return EndedRow(*listed[i]); };
  const bool searchable = !query.search.empty() || listed.size() > kEndedRows;
  return Html(
      "<section id='ended'><div class='heading'><h2>Ended jobs</h2>{}</div>"
      "<div class='card'>{}</div></section>",
      searchable ? SearchBox(query, "Find an ended job") : Html{},
      PagedTable(query, headings, listed.size(), kEndedRows, row));
}

}  // namespace gradcoord::observe
