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
constexpr size_t kShownIncidents = 16;

Query QueryOf(const std::map<std::string, std::string>& parameters) {
  const auto get = [&](const std::string& name) {
    const auto found = parameters.find(name);
    return found == parameters.end() ? "" : found->second.substr(0, limits::kNameBytes + 1);
  };
  return {get("job"), std::string{Trim(get("q"))},
          static_cast<size_t>(std::max(0, ParseInt(get("from")).value_or(0))),
          get("job").empty() && !get("ended").empty()};
}

Html Masthead(const View& view, const std::vector<const Incident*>& incidents) {
  Html notes;
  if (!incidents.empty()) {
    notes.Add("<a href='#errors'>last error {}</a>", Ago(incidents[0]->at, view.now));
  }
  if (view.status.standby()) {
    notes.Add("<span class='dot calm'>standby</span>");
  } else if (view.status.has_leadership()) {
    notes.Add("<span class='dot {}'>leader, term {}</span>",
              view.log.role == Monitor::Role::kLeader ? "good" : "watch",
              view.status.leadership().term());
  } else {
    notes.Add("<span>no store</span>");
  }
  notes.Add(
      "<span>version {}</span><span class='wide'>started {}</span><a href='metrics'>metrics</a>",
      view.status.version(), Ago(view.log.started, view.now));
  return Html("<header><a class='brand' href='?'>gradcoord</a><div class='notes'>{}</div></header>",
              notes);
}

Html Warnings(const View& view) {
  Html out;
  if (view.log.role == Monitor::Role::kLeaderWithoutLease) {
    out.Add(
        "<p class='banner watch'>This coordinator has lost its lease. It completes rounds, but "
        "evicts nobody and forms no epoch.</p>");
  }
  if (!view.status.store_error().empty()) {
    // The cause may name another job's record.
    out.Add("<p class='banner bad name'>The store cannot be used{}</p>",
            view.sees_all ? ": " + view.status.store_error() : ".");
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

Html JobRow(const JobView& job, const Findings& findings) {
  const std::optional<LastStep>& step = job.log.step;
  const bool has_loss = step && step->loss;
  return Html(
      "<tr><td class='name'><a href='{}'>{}</a>{}</td><td>{}</td><td class='number wide'>{}</td>"
      "<td class='number wide'>{}</td><td class='number'>{}</td><td class='number wide'>{}</td>"
      "<td class='wide'>{}</td><td class='number wide'>{}</td></tr>",
      Link({job.status.name()}), job.status.name(), Summary(findings), Badge(findings),
      Grouped(job.status.world_size()), job.status.epoch(), step ? Grouped(step->number) : "",
      has_loss ? Rounded(*step->loss) : "", Sparkline(job.monitor.history(job.status.name())),
      step ? Rounded(step->norm) : "");
}

// Those in trouble come first.
Html JobList(const View& view, const Query& query) {
  std::vector<std::pair<Findings, const JobView*>> listed;
  int64_t ranks = 0;
  int64_t troubled = 0;
  for (const JobView& job : view.jobs) {
    Findings findings = FindingsOf(job, view.now);
    ranks += job.status.world_size();
    troubled += findings[0].level < Finding::Level::kCalm ? 1 : 0;
    if (Matches(query, job.status.name())) listed.emplace_back(std::move(findings), &job);
  }
  std::ranges::stable_sort(listed, {}, [](const auto& entry) { return entry.first[0].level; });

  const Html headings(
      "<th>Job</th><th>State</th><th class='number wide'>Ranks</th>"
      "<th class='number wide'>Epoch</th><th class='number'>Step</th>"
      "<th class='number wide'>Loss</th><th class='wide'></th><th class='number wide'>Norm</th>");
  const auto row = [&](size_t i) { return JobRow(*listed[i].second, listed[i].first); };
  return Html(
      "<section id='jobs'><div class='heading'><div><h1>{} jobs</h1><div class='notes'>"
      "<span>{} ranks</span><span>{}</span></div></div>{}</div><div "
      "class='card'>{}</div></section>",
      Grouped(view.jobs.size()), Grouped(ranks),
      troubled == 0 ? "all running" : Grouped(troubled) + " to look at",
      SearchBox(query, "Find a job"), PagedTable(query, headings, listed.size(), kRows, row));
}

// A list of one would only cost a click.
Html Overview(const View& view, const Query& query) {
  if (view.jobs.empty() && view.ended.size() == 1) return PostMortem(*view.ended[0]);
  Html out;
  if (view.jobs.empty()) {
    out.Add(
        "<section><h1>No job is running</h1><p class='card empty'>A job appears here when its "
        "first worker joins.</p></section>");
  } else if (view.jobs.size() == 1) {
    out = JobSections(view.jobs[0], {view.jobs[0].status.name()}, view.now);
  } else {
    out = JobList(view, query);
  }
  if (!view.ended.empty()) out.Add("{}", EndedList(view, {.search = query.search, .ended = true}));
  return out;
}

// The newest, of the one job that the query names or of all.
std::vector<const Incident*> Incidents(const View& view, const Query& query) {
  std::vector<const Incident*> incidents;
  const auto add = [&](const std::vector<Incident>& more) {
    for (const Incident& incident : more) {
      if (query.job.empty() || incident.job == query.job) incidents.push_back(&incident);
    }
  };
  add(view.log.of_ended_jobs);
  add(view.log.of_no_job);
  for (const JobView& job : view.jobs) add(job.log.incidents);
  std::ranges::stable_sort(incidents, {}, &Incident::at);
  std::ranges::reverse(incidents);
  incidents.resize(std::min(incidents.size(), kShownIncidents));
  return incidents;
}

Html IncidentList(const std::vector<const Incident*>& incidents, const Query& query, WallTime now) {
  if (incidents.empty()) return Html("<p class='card empty'>None.</p>");
  Html items;
  for (const Incident* incident : incidents) {
    Html notes;
    if (incident->job != query.job) {
      notes.Add("<a class='name' href='{}'>{}</a>", Link({incident->job}), incident->job);
    }
    notes.Add("<span>{}</span>", Ago(incident->at, now));
    if (incident->times > 1) notes.Add("<span>{} times</span>", Grouped(incident->times));
    items.Add("<li><div class='notes'><b class='{}'>{}</b>{}</div><p class='name'>{}</p></li>",
              incident->warning ? "watch" : "bad", incident->title, notes, incident->message);
  }
  return Html("<ul class='card incidents'>{}</ul>", items);
}

}  // namespace

Response RenderPage(const View& view, const std::map<std::string, std::string>& parameters) {
  const Query query = QueryOf(parameters);
  const auto named =
      std::ranges::find(view.jobs, query.job, [](const JobView& job) { return job.status.name(); });
  const auto ended = std::ranges::find(view.ended, query.job, &v1::JobStatus::name);
  int status = 200;
  Html main;
  if (view.status.standby()) {
    main = Standby(view.status);
  } else if (named != view.jobs.end()) {
    main = JobSections(*named, query, view.now);
  } else if (ended != view.ended.end()) {
    main = PostMortem(**ended);
  } else if (!query.job.empty()) {
    status = 404;
    main = Html(
        "<section><h1 class='name'>{}</h1><p class='card empty'>No such job is running or has "
        "a post-mortem, or your token is not for it. <a href='?'>See all jobs.</a></p></section>",
        query.job);
  } else {
    main = query.ended ? EndedList(view, query) : Overview(view, query);
  }
  const std::vector<const Incident*> incidents = Incidents(view, query);
  const Html page(
      "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>"
      "<meta name='viewport' content='width=device-width, initial-scale=1'>"
      "<title>{}gradcoord</title><link rel='icon' href='icon.svg'>"
      "<link rel='stylesheet' href='page.css'><script defer src='page.js'></script>"
      "<noscript><meta http-equiv='refresh' content='10'></noscript></head><body>"
      "<p id='stale' class='banner watch' role='status' hidden></p>"
      "<div id='page'>{}<main>{}{}<section id='errors'><h2>Recent errors</h2>{}</section></main>"
      "</div></body></html>\n",
      query.job.empty() ? "" : query.job + " · ", Masthead(view, incidents), Warnings(view), main,
      IncidentList(incidents, query, view.now));
  return {status, page.markup(), "text/html; charset=utf-8"};
}

}  // namespace gradcoord::observe
