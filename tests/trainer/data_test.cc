#include <gtest/gtest.h>
#include <sys/stat.h>

#include <set>
#include <string>
#include <vector>

#include "model/batch.h"
#include "model/corpus.h"
#include "model/random.h"
#include "scratch.h"

namespace gradcoord::trainer {
namespace {

using namespace std::string_literals;
using Lines = std::vector<std::string>;

Lines DocumentsOf(const std::string& bytes) {
  const Corpus corpus(bytes);
  Lines documents;
  for (size_t i = 0; i < corpus.size(); ++i) documents.emplace_back(corpus[i]);
  return documents;
}

template <typename Unit>
std::string Widen(const std::basic_string<Unit>& text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (size_t i = 0; i < sizeof unit; ++i) {
      bytes += static_cast<char>(unit >> 8 * (big_endian ? sizeof unit - 1 - i : i));
    }
  }
  return bytes;
}

TEST(Corpus, ReadsAnyLineEndsMarksAndBlankLinesAsTheCleanText) {
  for (const char* text :
       {"one\n  two\n", "one\n  two", "one\r\n  two\r\n", "one\r  two\r", "one\r\r\n  two\x1a",
        "\xef\xbb\xbfone\n\xef\xbb\xbf  two\n", "\n \t\none \t\n\n\f\n  two  \n\n"}) {
    EXPECT_EQ(DocumentsOf(text), (Lines{"one", "  two"})) << text;
  }
}

TEST(Corpus, ReadsWideTextWithAMarkAsUtf8) {
  const Lines expected = {"a\u00e9", "\u0a0d\u20ac\U0001f600"};
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(DocumentsOf(Widen(u"\ufeffa\u00e9\r\n\u0a0d\u20ac\U0001f600"s, big_endian)),
              expected);
    EXPECT_EQ(DocumentsOf(Widen(U"\ufeffa\u00e9\r\n\u0a0d\u20ac\U0001f600"s, big_endian)),
              expected);
  }
}

TEST(Corpus, ReplacesBrokenWideCharacters) {
  EXPECT_EQ(DocumentsOf("\xfe\xff\xd8\x00\x00z\xdc\x00\x00"s), Lines{"\ufffdz\ufffd\ufffd"});
  EXPECT_EQ(DocumentsOf("\0\0\xfe\xff\x00\x11\x00\x00"s), Lines{"\ufffd"});
}

TEST(Corpus, KeepsBytesThatAreNotUtf8) {
  EXPECT_EQ(DocumentsOf("caf\xe9\0\xff\n\xff"s), (Lines{"caf\xe9\0\xff"s, "\xff"}));
}

TEST(Corpus, CutsALongLineAndLosesNothing) {
  const std::string first(256, 'a');
  const std::string second(256, 'b');
  EXPECT_EQ(DocumentsOf(first + second + "c\n" + first), (Lines{first, second, "c", first}));
}

TEST(Corpus, FingerprintFollowsTheDocumentsAlone) {
  EXPECT_EQ(Corpus("ab\nc\n").Fingerprint(), Corpus("ab\r\n\r\nc").Fingerprint());
  std::set<uint64_t> fingerprints;
  for (const char* text : {"ab\nc", "a\nbc", "abc", "c\nab", "ab\nd"}) {
    EXPECT_TRUE(fingerprints.insert(Corpus(text).Fingerprint()).second) << text;
  }
}

TEST(Corpus, LoadRefusesWhatCannotBeTrainedOnAndSaysWhy) {
  const Scratch scratch;
  ASSERT_EQ(mkfifo(scratch.Path("fifo").c_str(), 0600), 0);
  std::filesystem::resize_file(scratch.Write("huge", ""), Corpus::kFileBytes + 1);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {scratch.Path("missing"), "cannot be read: No such file or directory"},
      {scratch.Write("empty", ""), "is empty"},
      {scratch.Write("blank", " \r\n\t\n"), "has only blank lines"},
      {scratch.Write("mark", "\xff\xfe"), "has only blank lines"},
      {scratch.Path(""), "is a directory"},
      {scratch.Path("fifo"), "is a pipe or a device"},
      {scratch.Path("huge"), "has 1073741825 bytes; the limit is 1073741824"}};
  for (const auto& [path, problem] : cases) {
    const std::string message(Corpus::Load(path).status().message());
    EXPECT_NE(message.find(path), std::string::npos) << message;
    EXPECT_NE(message.find(problem), std::string::npos) << message;
  }
}

TEST(Corpus, LoadTakesTextWithColoursOtherEncodingsOrAStrayByte) {
  const Scratch scratch;
  for (const std::string& text :
       {"\x1b[1ma\x1b[0m\tb\f_\bc\x1f"s, "caf\xe9\x93\x94"s, "a\0b"s, Widen(u"\ufeffwide"s, false),
        std::string(500, 'a') + "\0\0\x01\x02"s}) {
    EXPECT_TRUE(Corpus::Load(scratch.Write("text", text)).ok()) << text;
  }
}

TEST(Random, MixGivesSplitMix64sFirstOutputForASeedOfZero) {
  EXPECT_EQ(Random::Mix(0x9e3779b97f4a7c15), 0xe220a8397b1dcdaf);
}

using Texts = std::vector<std::string_view>;

// Each document is its own number.
Corpus Numbers(int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += std::to_string(i) + "\n";
  return Corpus(text);
}

Texts All(const Corpus& corpus) {
  Texts texts(corpus.size());
  for (size_t i = 0; i < texts.size(); ++i) texts[i] = corpus[i];
  return texts;
}

TEST(DrawDocuments, ChangesWithTheSeedAndTheStepAndNothingElse) {
  const Corpus corpus = Numbers(1000);
  const Texts drawn = DrawDocuments(corpus, 32, 1, 2);
  EXPECT_NE(DrawDocuments(corpus, 32, 2, 1), drawn);
  EXPECT_NE(DrawDocuments(corpus, 32, 2, 2), drawn);
  EXPECT_NE(DrawDocuments(corpus, 32, 1, 3), drawn);
  EXPECT_EQ(DrawDocuments(corpus, 32, 1, 2), drawn);
}

TEST(DrawDocuments, OverManyStepsCoversEverySizeAndDocument) {
  std::set<size_t> sizes;
  const Corpus corpus = Numbers(3);
  std::set<std::string_view> documents;
  for (int step = 1; step <= 200; ++step) {
    const Texts drawn = DrawDocuments(corpus, 4, 0, step);
    sizes.insert(drawn.size());
    documents.insert(drawn.begin(), drawn.end());
    EXPECT_EQ(DrawDocuments(corpus, 1, 0, step).size(), 1);
  }
  EXPECT_EQ(sizes, (std::set<size_t>{2, 3, 4, 5, 6}));
  EXPECT_EQ(documents, (std::set<std::string_view>{"0", "1", "2"}));
}

TEST(Deal, GivesEachDocumentToOneRankAndSometimesLeavesARankNone) {
  const Corpus corpus = Numbers(32);
  const Texts documents = All(corpus);
  for (const int world_size : {1, 2, 3, 4, 40}) {
    int empty_hands = 0;
    for (int step = 1; step <= 50; ++step) {
      Texts dealt;
      for (int rank = 0; rank < world_size; ++rank) {
        const auto hand = Deal(documents, rank, world_size, 7, step);
        dealt.insert(dealt.end(), hand.begin(), hand.end());
        empty_hands += hand.empty() ? 1 : 0;
      }
      ASSERT_EQ(dealt, documents);
    }
    EXPECT_EQ(empty_hands > 0, world_size > 1);
  }
}

TEST(SplitMicrobatches, KeepsEachDocumentOnceInUnevenRunsOfWhichSomeAreEmpty) {
  const Corpus corpus = Numbers(20);
  const Texts share = All(corpus);
  std::set<size_t> sizes;
  for (int step = 1; step <= 20; ++step) {
    const auto microbatches = SplitMicrobatches(share, 5, 2, 7, step);
    ASSERT_EQ(microbatches.size(), 5);
    Texts joined;
    for (const auto microbatch : microbatches) {
      joined.insert(joined.end(), microbatch.begin(), microbatch.end());
      sizes.insert(microbatch.size());
    }
    ASSERT_EQ(joined, share);
  }
  EXPECT_EQ(*sizes.begin(), 0);
  EXPECT_GT(*sizes.rbegin(), 8);
  EXPECT_EQ(SplitMicrobatches({}, 3, 0, 7, 1).size(), 3);
}

}  // namespace
}  // namespace gradcoord::trainer
