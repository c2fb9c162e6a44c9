#include "page/page.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "page/plot.h"
#include "page/sections.h"

namespace gradcoord::observe {
namespace {

constexpr size_t kRows = 50;
constexpr size_t kDetailBytes = 160;

Query QueryOf(const std::map<std::string, std::string>& parameters) {
  const auto get = [&](const std::string& name) {
    const auto found = parameters.find(name);
    return found == parameters.end() ? "" : found->second.substr(0, limits::kNameBytes + 1);
  };
  return {get("job"), std::string{Trim(get("q"))},
          static_cast<size_t>(std::max(0, ParseInt(get("from")).value_or(0)))};
}

Html Masthead(const View& view, const std::vector<Incident>& incidents) {
  Html notes;
  if (!incidents.empty()) {
    notes.Add("<a href='#errors'>last error {}</a>",
              Ago(std::ranges::max(incidents, {}, &Incident::at).at, view.now));
  }
  if (view.status.standby()) {
    notes.Add("<span class='dot calm'>standby</span>");
  } else if (view.status.has_leadership()) {
    notes.Add("<span class='dot {}'>leader, term {}</span>",
              view.totals.role == CoordinatorLog::Role::kLeader ? "good" : "watch",
              view.status.leadership().term());
  } else {
    notes.Add("<span>no store</span>");
  }
  notes.Add(
      "<span>version {}</span><span class='wide'>started {}</span><a href='metrics'>metrics</a>",
      view.status.version(), Ago(view.totals.started, view.now));
  return Html("<header><a class='brand' href='?'>gradcoord</a><div class='notes'>{}</div></header>",
              notes);
}

Html Warnings(const View& view) {
  Html out;
  if (view.totals.role == CoordinatorLog::Role::kLeaderWithoutLease) {
    out.Add(
        "<p class='banner watch'>This coordinator has lost its lease. It completes rounds, but "
        "evicts nobody and forms no epoch.</p>");
  }
  if (!view.status.store_error().empty()) {
    // The cause may name another job's record.
    out.Add("<p class='banner bad name'>The store cannot be used{}</p>",
            view.sees_all() ? ": " + view.status.store_error() : ".");
  }
  return out;
}

Html Standby(const v1::StatusReply& status) {
  return Html(
      "<section><h1>This coordinator is a standby</h1><p class='card empty'>{}</p></section>",
      status.leader().empty()
          ? Html("It has no jobs, and knows of no leader just now.")
          : Html("It has no jobs. The leader serves workers at <b class='name'>{}</b>, and "
                 "this one takes over if that fails.",
                 status.leader()));
}

Html JobRow(const JobView& job, const Health& health) {
  const std::optional<LastStep>& step = job.tally.step;
  const bool has_loss = step && step->loss;
  Html detail;
  if (!health.detail.empty()) {
    detail.Add("<div class='detail'>{}</div>", Printable(health.detail, kDetailBytes));
  }
  return Html(
      "<tr><td class='name'><a href='{}'>{}</a>{}</td><td>{}</td><td class='number wide'>{}</td>"
      "<td class='number wide'>{}</td><td class='number'>{}</td><td class='number wide'>{}</td>"
      "<td class='wide'>{}</td><td class='number wide'>{}</td></tr>",
      Link({{"job", job.log->name()}}), job.log->name(), detail, Badge(health),
      Grouped(job.status->world_size()), job.status->epoch(), step ? Grouped(step->number) : "",
      has_loss ? Rounded(*step->loss) : "", Sparkline(job.log->history(), &StepRange::loss),
      step ? Rounded(step->norm) : "");
}

// Those in trouble come first.
Html JobList(const View& view, const Query& query) {
  std::vector<std::pair<Health, const JobView*>> listed;
  int64_t ranks = 0;
  int64_t troubled = 0;
  for (const JobView& job : view.jobs) {
    Health health = HealthOf(job, view.now);
    ranks += job.status->world_size();
    troubled += health.level != Health::Level::kGood ? 1 : 0;
    if (Matches(query, job.log->name())) listed.emplace_back(std::move(health), &job);
  }
  std::ranges::stable_sort(listed, {}, [](const auto& entry) { return entry.first.level; });

  const Rows rows = PageOf(listed.size(), kRows, query);
  Html body;
  for (size_t i = rows.begin; i < rows.end; ++i) {
    body.Add("{}", JobRow(*listed[i].second, listed[i].first));
  }
  Html table("<p class='empty'>No job matches.</p>");
  if (!body.empty()) {
    table = Html(
        "<div class='scroll'><table><tr><th>Job</th><th>State</th>"
        "<th class='number wide'>Ranks</th><th class='number wide'>Epoch</th>"
        "<th class='number'>Step</th><th class='number wide'>Loss</th><th class='wide'></th>"
        "<th class='number wide'>Norm</th></tr>{}</table></div>",
        body);
  }
  return Html(
      "<section id='jobs'><div class='heading'><div><h1>{} jobs</h1><div class='notes'>"
      "<span>{} ranks</span><span>{}</span></div></div>{}</div><div class='card'>{}{}</div>"
      "</section>",
      Grouped(static_cast<int64_t>(view.jobs.size())), Grouped(ranks),
      troubled == 0 ? "all running" : Grouped(troubled) + " to look at",
      SearchBox(query, "Find a job"), table, rows.pager);
}

// Of the one job that the query names, or of all.
std::vector<Incident> Incidents(const View& view, const Query& query) {
  std::vector<Incident> incidents = view.PastIncidents();
  for (const JobView& job : view.jobs) {
    if (!query.job.empty() && job.log->name() != query.job) continue;
    std::ranges::move(job.log->incidents(), std::back_inserter(incidents));
  }
  std::erase_if(incidents, [&](const Incident& incident) {
    return !query.job.empty() && incident.words->job != query.job;
  });
  return incidents;
}

}  // namespace

Response RenderPage(const View& view, const std::map<std::string, std::string>& parameters) {
  const Query query = QueryOf(parameters);
  const auto named =
      std::ranges::find(view.jobs, query.job, [](const JobView& job) { return job.log->name(); });
  int status = 200;
  Html main;
  if (view.status.standby()) {
    main = Standby(view.status);
  } else if (named != view.jobs.end()) {
    main = JobSections(*named, query, view.now);
  } else if (!query.job.empty()) {
    status = 404;
    main = Html(
        "<section><h1 class='name'>{}</h1><p class='card empty'>No such job is running, or your "
        "token is not for it. <a href='?'>See all jobs.</a></p></section>",
        query.job);
  } else if (view.jobs.empty()) {
    main = Html(
        "<section><h1>No jobs</h1><p class='card empty'>A job appears here when its first worker "
        "joins.</p></section>");
  } else if (view.jobs.size() == 1) {
    // A list of one would only cost a click.
    main = JobSections(view.jobs[0], {view.jobs[0].log->name()}, view.now);
  } else {
    main = JobList(view, query);
  }
  const std::vector<Incident> incidents = Incidents(view, query);
  const Html page(
      "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>"
      "<meta name='viewport' content='width=device-width, initial-scale=1'>"
      "<title>{}gradcoord</title><link rel='icon' href='icon.svg'>"
      "<link rel='stylesheet' href='page.css'><script defer src='page.js'></script>"
      "<noscript><meta http-equiv='refresh' content='10'></noscript></head><body>"
      "<p id='stale' class='banner watch' role='status' hidden></p>"
      "<div id='page'>{}<main>{}{}{}</main></div></body></html>\n",
      query.job.empty() ? "" : query.job + " · ", Masthead(view, incidents), Warnings(view), main,
      IncidentsSection(incidents, view.now, /*name_jobs=*/query.job.empty()));
  return {status, page.markup(), "text/html; charset=utf-8"};
}

}  // namespace gradcoord::observe
