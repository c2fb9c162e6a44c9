#include "answers.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/unknown_field_set.h>

#include <map>
#include <set>

#include "gradcoord/core/check.h"

namespace gradcoord::access {
namespace {

using google::protobuf::FileDescriptor;
using Fields = google::protobuf::UnknownFieldSet;

constexpr unsigned char kDescriptors[] = {
#include "descriptors.inc"
};

constexpr char kCoordinatorService[] = "gradcoord.v1.Coordinator";
constexpr char kHealthService[] = "grpc.health.v1.Health";

// The fields of a reflection request, and of its reply.
enum Question { kByFile = 3, kBySymbol = 4, kByExtension = 5, kExtensions = 6, kServices = 7 };
enum Answer { kRequest = 2, kFiles = 4, kExtensionList = 5, kServiceList = 6, kError = 7 };
enum Code { kInvalidArgument = 3, kNotFound = 5 };

std::string Bytes(const Fields& fields) {
  std::string bytes;
  GRADCOORD_CHECK(fields.SerializeToString(&bytes));
  return bytes;
}

// A message with one string or message in it. Joining two messages merges them.
std::string Field(int number, const std::string& value) {
  Fields fields;
  fields.AddLengthDelimited(number, value);
  return Bytes(fields);
}

std::string Field(int number, int value) {
  Fields fields;
  fields.AddVarint(number, value);
  return Bytes(fields);
}

std::string Failure(Code code, const std::string& message) {
  return Field(kError, Field(1, code) + Field(2, message));
}

// The last string or message whose number is in a range. Its number is 0 if there is none.
struct Found {
  int number = 0;
  std::string value;
};

std::optional<Found> Find(const std::string& message, int first, int last) {
  Fields fields;
  if (!fields.ParseFromString(message)) return std::nullopt;
  Found found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const auto& field = fields.field(i);
    if (field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        field.number() >= first && field.number() <= last) {
      found = {field.number(), std::string{field.length_delimited()}};
    }
  }
  return found;
}

class Schema {
 public:
  Schema() {
    google::protobuf::FileDescriptorSet set;
    if (!set.ParseFromArray(kDescriptors, sizeof kDescriptors)) return;
    for (const auto& file : set.file()) files_[pool_.BuildFile(file)] = file.SerializeAsString();
  }

  std::string Answer(const Found& question) const {
    switch (question.number) {
      case kByFile:
        return Files(pool_.FindFileByName(question.value));
      case kBySymbol:
        return Files(pool_.FindFileContainingSymbol(question.value));
      case kByExtension:
        return Files(nullptr);
      case kExtensions:
        if (pool_.FindMessageTypeByName(question.value) == nullptr) return Files(nullptr);
        return Field(kExtensionList, Field(1, question.value));
      case kServices:
        return Field(kServiceList,
                     Field(1, Field(1, kCoordinatorService)) + Field(1, Field(1, kHealthService)));
      default:
        return Failure(kInvalidArgument, "the request asks nothing");
    }
  }

 private:
  std::string Files(const FileDescriptor* file) const {
    if (file == nullptr) return Failure(kNotFound, "there is no such file or symbol");
    std::set<const FileDescriptor*> sent;
    return Field(kFiles, WithImports(*file, sent));
  }

  std::string WithImports(const FileDescriptor& file, std::set<const FileDescriptor*>& sent) const {
    if (!sent.insert(&file).second) return "";
    std::string files = Field(1, files_.at(&file));
    for (int i = 0; i < file.dependency_count(); ++i) {
      files += WithImports(*file.dependency(i), sent);
    }
    return files;
  }

  google::protobuf::DescriptorPool pool_;
  std::map<const FileDescriptor*, std::string> files_;
};

}  // namespace

std::optional<std::string> ServiceAskedAbout(const std::string& request) {
  const std::optional<Found> service = Find(request, 1, 1);
  return service ? std::optional(service->value) : std::nullopt;
}

Health HealthOf(const std::string& service, bool leading) {
  if (service == kCoordinatorService) return leading ? Health::kServing : Health::kNotServing;
  return service.empty() || service == kHealthService ? Health::kServing : Health::kUnknownService;
}

std::string HealthReply(Health health) { return Field(1, static_cast<int>(health)); }

std::optional<std::string> Reflect(const std::string& request) {
  static const Schema* const schema = new Schema;  // Never freed: a server may outlive main.
  const std::optional<Found> question = Find(request, kByFile, kServices);
  if (!question) return std::nullopt;
  return Field(kRequest, request) + schema->Answer(*question);
}

}  // namespace gradcoord::access
