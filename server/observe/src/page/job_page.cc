// One job: how it is doing, its last step, its curves and its groups.

#include <algorithm>

#include "gradcoord/core/text.h"
#include "page/plot.h"
#include "page/sections.h"

namespace gradcoord::observe {
namespace {

using Group = v1::GroupStatus;

constexpr size_t kGroups = 12;

Html Notes(const JobView& job, WallTime now) {
  const v1::JobStatus& status = job.status;
  Html notes;
  const auto drained = std::ranges::count_if(status.unranked(), &v1::MemberStatus::drained);
  if (const auto spares = status.unranked_size() - drained; spares > 0) {
    notes.Add("<span>{} with no rank</span>", spares);
  }
  if (drained > 0) notes.Add("<a href='#members'>{} drained</a>", drained);
  notes.Add("<span>first seen {}</span>", Ago(job.log.started, now));
  if (!job.log.rounds.empty()) {
    notes.Add("<span>last active {}</span>", Ago(job.log.last_round, now));
  }
  return notes;
}

Html Figures(const JobView& job) {
  const JobLog& log = job.log;
  if (log.steps == 0) return {};
  Html figures;
  const auto add = [&](std::string_view name, const std::string& value) {
    figures.Add("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  if (const std::optional<LastStep>& step = log.step) {
    add("Step", Grouped(step->number));
    if (step->loss) add("Loss", Rounded(*step->loss));
    add("Gradient norm", Rounded(step->norm));
    if (step->loss) add("Weight", Rounded(step->weight));
  }
  add("Clipped steps", Grouped(log.clipped_steps));
  // The log counts the steps of groups too, and the history those from before a takeover.
  add("Non-finite steps",
      Grouped(std::max(log.nonfinite_steps, job.status.history().nonfinite_steps())));
  return Html("<dl class='card figures'>{}</dl>", figures);
}

Html Plots(const JobView& job) {
  const History history = job.monitor.history(job.status.name());
  if (history.ranges().empty()) return {};
  // A job that only clips has no loss to show.
  const bool has_loss =
      (job.log.step && job.log.step->loss) ||
      std::ranges::any_of(history.ranges(), [](const StepRange& s) { return s.loss.count > 0; });
  return Html("<div class='plots'>{}{}</div>",
              has_loss ? Plot("Loss", history, &StepRange::loss) : Html{},
              Plot("Gradient norm", history, &StepRange::norm));
}

Html GroupRow(const v1::JobStatus& job, const Group& group) {
  std::string doing = "no open round";
  if (group.has_failure()) {
    const std::string& message = group.failure().message();
    doing = message == job.failure().message() ? "failed with its epoch" : message;
  } else if (group.has_open_round()) {
    const Group::OpenRound& round = group.open_round();
    doing = round.call() + (round.tag().empty() ? "" : " " + Quote(round.tag())) + " has waited " +
            Lasting(Milliseconds(round.age_ms())) + " for " +
            NameRanks(job, Span(round.missing_ranks()));
  }
  std::string last;
  if (group.has_usually_last_rank() && group.ranks_size() > 1) {
    const int rank = group.usually_last_rank();
    last = NameRanks(job, {&rank, 1}) + ", in " +
           FormatCount(static_cast<int64_t>(group.usually_last_rounds()), "round");
  }
  return Html(
      "<tr><td class='name'>{}</td><td class='wide'>{}</td><td class='number wide'>{}</td>"
      "<td class='name'>{}</td><td class='name'>{}</td></tr>",
      group.name().empty() ? Html("<em>whole job</em>") : Html("{}", group.name()),
      FormatRuns(Span(group.ranks())), Grouped(group.rounds()), last, doing);
}

Html GroupsSection(const v1::JobStatus& job) {
  if (job.groups().empty()) return {};
  // In whole seconds, so that a healthy job's rows keep still.
  const std::vector<const Group*> groups = GroupsByUrgency(job, /*unit_ms=*/1000);
  Html rows;
  for (size_t i = 0; i < std::min(groups.size(), kGroups); ++i) {
    rows.Add("{}", GroupRow(job, *groups[i]));
  }
  Html more;
  if (groups.size() > kGroups) {
    more.Add("<div class='pager'>and {} more, none of which has waited longer</div>",
             Grouped(groups.size() - kGroups));
  }
  const Html headings(
      "<th>Group</th><th class='wide'>Ranks</th><th class='number wide'>Rounds</th>"
      "<th>Usually last</th><th>Now</th>");
  return Html("<section id='groups'><h2>Groups</h2><div class='card'>{}{}</div></section>",
              Table(headings, rows), more);
}

}  // namespace

Html JobHeading(const v1::JobStatus& job, const Findings& findings, const Html& notes) {
  Html size("<span>epoch {}</span><span>{}</span>", job.epoch(),
            job.world_size() == 1 ? "1 rank" : Grouped(job.world_size()) + " ranks");
  if (job.max_workers() > 0) {
    size.Add("<span>elastic, {} to {}</span>", job.min_workers(), job.max_workers());
  }
  return Html("<div class='title'><h1 class='name'>{}</h1>{}</div><div class='notes'>{}{}</div>{}",
              job.name(), Badge(findings), size, notes, Banners(findings, job));
}

Html JobSections(const JobView& job, const Query& query, WallTime now) {
  const v1::JobStatus& status = job.status;
  return Html("<section id='job'>{}{}{}</section>{}{}{}{}",
              JobHeading(status, FindingsOf(job, now), Notes(job, now)), Figures(job), Plots(job),
              MembersSection(status, query), NonfiniteSection(status.history()),
              EpochsSection(status.history()), GroupsSection(status));
}

}  // namespace gradcoord::observe
