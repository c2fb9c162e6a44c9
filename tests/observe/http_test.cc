#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "gradcoord/core/address.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/observe/http_server.h"
#include "scene.h"

namespace gradcoord::observe {
namespace {

using Kind = server::Event::Kind;
using Answer = absl::StatusOr<v1::StatusReply>;

class Http : public testing::Test {
 protected:
  void Start(HttpOptions options = {}) {
    if (!options.status) options.status = [](const v1::StatusRequest&) { return RunningJob(); };
    server_ = HttpServer::Start("127.0.0.1:0", monitor_, options).value();
  }

  static v1::StatusReply RunningJob() {
    Scene scene;
    scene.Start("run", 2);
    return scene.status;
  }

  Descriptor Connect() const {
    Descriptor peer(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address = {
        AF_INET, htons(ParseAddress(server_->address())->port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(peer.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    return peer;
  }

  static std::string ReadAll(const Descriptor& peer) {
    std::string all;
    std::array<char, 4096> buffer;
    for (ssize_t size = 0; (size = read(peer.get(), buffer.data(), buffer.size())) > 0;) {
      all.append(buffer.data(), size);
    }
    return all;
  }

  std::string Exchange(const std::string& request) const {
    const Descriptor peer = Connect();
    send(peer.get(), request.data(), request.size(), MSG_NOSIGNAL);
    return ReadAll(peer);
  }

  std::string Get(const std::string& path, const std::string& header = "Host: localhost") const {
    return Exchange("GET " + path + " HTTP/1.1\r\n" + header + "\r\n\r\n");
  }

  static int Code(const std::string& response) { return std::stoi(response.substr(9)); }

  void Send(const server::Event& event) { monitor_.OnEvents({&event, 1}); }

  Monitor monitor_;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(Http, ServesEachPathWithItsTypeAndAStrictPolicy) {
  Start();
  for (const auto& [path, type] : {std::pair{"/", "text/html"},
                                   {"/metrics", "text/plain; version=0.0.4"},
                                   {"/healthz", "text/plain"},
                                   {"/readyz?verbose", "text/plain"},
                                   {"/page.css", "text/css"},
                                   {"/page.js", "text/javascript"},
                                   {"/icon.svg", "image/svg+xml"}}) {
    const std::string response = Get(path);
    EXPECT_EQ(Code(response), 200) << path;
    EXPECT_TRUE(Has(response, std::string{"Content-Type: "} + type)) << response;
    EXPECT_TRUE(Has(response, "Content-Security-Policy: default-src 'none';")) << response;
    EXPECT_FALSE(Has(response, "unsafe-"));
  }
}

TEST_F(Http, RefusesWhatItDoesNotServe) {
  Start();

  EXPECT_EQ(Code(Get("/elsewhere")), 404);
  EXPECT_EQ(Code(Exchange("POST / HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n")), 405);
  EXPECT_EQ(Code(Exchange("not http\r\n\r\n")), 400);
  EXPECT_EQ(Code(Get("/?q=" + std::string(9000, 'x'))), 414);
  EXPECT_EQ(Code(Get("/", "Cookie: " + std::string(40'000, 'x'))), 431);
  EXPECT_EQ(Exchange("\x16\x03\x01"), "");  // TLS, which is off.
}

TEST_F(Http, ShowsJobsOnlyUnderItsOwnNames) {
  Start({.names = {"Pool.example"}});
  std::array<char, 256> machine{};
  gethostname(machine.data(), machine.size() - 1);

  for (const char* own : {"localhost:9000", "LOCALHOST.", "a.localhost", "127.0.0.1",
                          "10.1.2.3:7412", "[::1]", "[fd00::1]:7412", "pool.example:7412",
                          "pool.example.", static_cast<const char*>(machine.data())}) {
    EXPECT_EQ(Code(Get("/metrics", std::string{"host: "} + own)), 200) << own;
  }
  for (const char* other : {"other.example", "localhost.other.example", "127.0.0.1.other.example",
                            "a.pool.example", "pool", "notlocalhost", "localhost@other.example"}) {
    const std::string header = std::string{"Host: "} + other;
    for (const char* path : {"/", "/metrics"}) {
      EXPECT_EQ(Code(Get(path, header)), 421) << other;
      EXPECT_TRUE(Has(Get(path, header), "--http-name"));
    }
    EXPECT_EQ(Code(Get("/readyz", header)), 200);
  }
}

TEST_F(Http, TakesOrdinaryVariations) {
  Start();

  EXPECT_TRUE(Exchange("GET /healthz HTTP/1.0\n\n").ends_with("\r\n\r\nok\n"));
  EXPECT_TRUE(Exchange("HEAD /healthz HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
  EXPECT_TRUE(Get("/healthz", "Range: bytes=0-1,0-1").ends_with("\r\n\r\nok\n"));
  EXPECT_EQ(Code(Get("/", "Cookie: " + std::string(10'000, 'x'))), 200);
  EXPECT_TRUE(Has(Get("/", "accept-encoding: br, gzip"), "Content-Encoding: gzip"));
}

TEST_F(Http, WantsTheTokenForThePageAndMetricsButNotForProbes) {
  Start({.gate = access::Gate::Open({.token = "open:sesame"}).value()});

  for (const char* path : {"/", "/metrics"}) {
    EXPECT_EQ(Code(Get(path)), 401);
    EXPECT_TRUE(Has(Get(path), "WWW-Authenticate: Basic"));
    EXPECT_TRUE(Has(Get(path), "no token"));
    EXPECT_TRUE(Has(Get(path, "Authorization: Bearer open"), "token is wrong"));
    EXPECT_EQ(Code(Get(path, "Authorization: Bearer open:sesame")), 200);
    EXPECT_EQ(Code(Get(path, "authorization: basic bWU6b3BlbjpzZXNhbWU=")), 200);  // me:open:sesame
    EXPECT_EQ(Code(Get(path, "Authorization: Basic bWU6")), 401);                  // me:
    EXPECT_EQ(Code(Get(path, "Authorization: Basic !")), 401);
  }
  EXPECT_EQ(Code(Get("/healthz")), 200);
  EXPECT_EQ(Code(Get("/readyz")), 200);
}

TEST_F(Http, AStandbyIsReadyUnlessItCannotUseItsStore) {
  for (const bool standby : {false, true}) {
    for (const bool broken : {false, true}) {
      v1::StatusReply reply;
      reply.set_standby(standby);
      reply.set_store_error(broken ? "forbidden" : "");
      Start({.status = [reply](const v1::StatusRequest&) { return reply; }});

      EXPECT_EQ(Code(Get("/readyz")), standby && broken ? 503 : 200);
      EXPECT_EQ(Code(Get("/healthz")), 200);
    }
  }
}

TEST_F(Http, IsUnhealthyWhenTheCoordinatorDoesNotAnswer) {
  Start(
      {.status = [](const v1::StatusRequest&) { return Answer{absl::UnavailableError("gone")}; }});

  for (const char* path : {"/healthz", "/readyz", "/metrics", "/"}) EXPECT_EQ(Code(Get(path)), 503);
}

TEST_F(Http, SaysWhyItCannotStart) {
  Start();
  const auto why = [&](const std::string& listen) {
    const HttpOptions options = {.status = [](const v1::StatusRequest&) { return RunningJob(); }};
    return std::string{HttpServer::Start(listen, monitor_, options).status().message()};
  };

  EXPECT_TRUE(Has(why(server_->address()), server_->address() + ": the port is already in use"));
  EXPECT_TRUE(Has(why("8080"), "HOST:PORT"));
}

TEST_F(Http, DropsIdleConnectionsToAnswerAProbeAndToStop) {
  Start();
  std::vector<Descriptor> idle;
  idle.reserve(100);
  for (int i = 0; i < 100; ++i) idle.push_back(Connect());

  EXPECT_EQ(Code(Get("/healthz")), 200);
  char byte = 0;
  EXPECT_EQ(recv(idle.front().get(), &byte, 1, MSG_DONTWAIT), 0);
  server_.reset();
  EXPECT_EQ(recv(idle.back().get(), &byte, 1, MSG_DONTWAIT), 0);
}

TEST_F(Http, AScrapeThatHangsHoldsUpNeitherEventsNorProbes) {
  std::promise<void> entered;
  std::promise<void> released;
  Start({.status = [&](const v1::StatusRequest& request) {
    if (request.job().empty()) {
      entered.set_value();
      released.get_future().wait();
    }
    return RunningJob();
  }});
  auto scrape = std::async(std::launch::async, [&] { return Get("/metrics"); });
  entered.get_future().wait();

  Send({Kind::kJobStarted, "run"});
  Send(Scene::StepEvent("run", 42, 1, 1));
  EXPECT_EQ(Code(Get("/healthz")), 200);
  released.set_value();
  EXPECT_TRUE(Has(scrape.get(), "gradcoord_job_step{training_job=\"run\"} 42"));
}

TEST_F(Http, AsksAgainForAJobThatWasCutShort) {
  Scene scene;
  scene.Start("first", 1);
  Scene::Stall(scene.Start("run", 2), 1, 5000);
  Start({.status = [whole = scene.status](const v1::StatusRequest& request) {
    v1::StatusReply reply = whole;
    if (request.job().empty()) {
      reply.mutable_jobs(1)->clear_groups();
      reply.mutable_jobs(1)->set_truncated(true);
    } else {
      reply.mutable_jobs()->DeleteSubrange(0, 1);
    }
    return reply;
  }});
  Send({Kind::kJobStarted, "first"});
  Send({Kind::kJobStarted, "run"});
  const std::string metrics = Get("/metrics");

  EXPECT_TRUE(Has(metrics, "gradcoord_job_open_round_age_seconds{training_job=\"run\"} 5"));
  EXPECT_TRUE(Has(metrics, "gradcoord_job_world_size{training_job=\"first\"} 1"));
}

TEST_F(Http, FinishesAnAnswerThatIsLargerThanTheSocketHolds) {
  Scene scene;
  for (int i = 0; i < 1000; ++i) {
    Send({Kind::kJobStarted, scene.Start(std::to_string(i) + std::string(100, 'x'), 1).name()});
  }
  Start({.status = [reply = scene.status](const v1::StatusRequest&) { return reply; }});
  const std::string response = Get("/metrics");

  const size_t body = response.size() - response.find("\r\n\r\n") - 4;
  EXPECT_GT(body, 8 << 20);
  EXPECT_TRUE(Has(response, "Content-Length: " + std::to_string(body) + "\r\n"));
}

TEST_F(Http, ServesWhileJobsComeAndGo) {
  Start();
  std::atomic<bool> done = false;
  std::thread coordinator([&] {
    while (!done) {
      monitor_.OnRole(Monitor::Role::kLeader, 1);
      Send({Kind::kJobStarted, "run"});
      for (int step = 0; step < 300; ++step) Send(Scene::StepEvent("run", step, step, 1));
      Send({Kind::kRefusal, "run", 1, Error{ErrorKind::kOrder, "calls differ"}});
      Send({Kind::kJobEnded, "run"});
      monitor_.OnRole(Monitor::Role::kStandby, 1);
    }
  });
  for (int seen = 0; seen < 10 && !HasFailure();) {
    EXPECT_EQ(Code(Get("/metrics")), 200);
    if (Has(Get("/"), "<figure")) ++seen;
  }
  done = true;
  coordinator.join();
}

}  // namespace
}  // namespace gradcoord::observe
