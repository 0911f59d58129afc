package keyspace

import (
	"reflect"
	"strings"
	"testing"
)

const (
	half   = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"
	upper  = "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"
	bounds = ", '0x0000000000000000', '0x8000000000000000'"
)

var accepted = map[string]string{ // text → canonical text, if it differs
	half:                                  "",
	upper + " || " + half + " || " + half: "",
	"shardRange(namespacedName(owner)" + bounds + ", 'xxh64')":                                   "",
	"shardRange(object.metadata.labels['example.com/team']" + bounds + ")":                       "",
	"shardRange(object.spec.my-field" + bounds + ")":                                             "",
	"shardRange(object.metadata.uid,'0x0','0x8000000000000000','fnv1a')":                         half,
	"((" + half + ") || (" + upper + "))":                                                        half + " || " + upper,
	"\tshardRange (\n(object . metadata).uid, (\"0x0\"), r'''0x8000000000000000''' ) // comment": half,
	`shardRange(object.metadata.uid, '\x30x0', '\060x8000000000000000')`:                         half,
	`shardRange(object.metadata.labels["a"], '0x0', '0xABCDEF0000000000')`: "" +
		"shardRange(object.metadata.labels['a'], '0x0000000000000000', '0xabcdef0000000000')",
	strings.Repeat(half+" || ", MaxRanges-1) + half: "",
}

var refused = map[string]string{ // text → part of the error
	" ":                       "blank",
	"junk":                    `expected shardRange(key, start, end) at offset 0, found "junk"`,
	"nonsense." + half:        "expected shardRange",
	half + "." + half:         `expected "||" or the end`,
	half + " && " + half:      `expected "||" or the end`,
	half + " ||":              "the text ends",
	"(" + half:                `expected ")"`,
	half + ")":                `expected "||" or the end`,
	"shardRange(owner.uid, '": "not closed",
	half + " || shardRange(owner.uid" + bounds + ")":                      "one key",
	half + " || shardRange(object.metadata.uid" + bounds + ", 'xxh64')":   "one hash",
	"shardRange(owner.uid" + bounds + ", 'md5')":                          `unknown hash "md5"`,
	"shardRange(metadata.uid" + bounds + ")":                              "unknown key",
	"shardRange(object.metadata.labels" + bounds + ")":                    "unknown key",
	"shardRange(namespacedName(parent)" + bounds + ")":                    "unknown key",
	"shardRange(object.metadata.labels['a\r\nb']" + bounds + ")":          "not a label key",
	"shardRange(owner.uid, '0x0', '0x8')":                                 "'0x0000000000000008' or '0x8000000000000000'",
	"shardRange(owner.uid, '0x0', '0x0')":                                 "less than its end",
	"shardRange(owner.uid, '0x10000000000000000', '0x10000000000000000')": "less than its end",
	"shardRange(owner.uid, '0x0', '0x10000000000000001')":                 "16 hex digits",
	"shardRange(owner.uid, '0x0', '0x00000000000000001')":                 "16 hex digits",
	"shardRange(owner.uid, '0x0', '0x+000000000000001')":                  "16 hex digits",
	"shardRange(owner.uid, 0, 8)":                                         "a quoted bound",
	strings.Repeat(half+"||", MaxRanges) + half:                           "more than 256 ranges",
	"[" + strings.Repeat("1,", 49000) + "]." + half:                       "the limit is 32768",
}

func TestParse(t *testing.T) {
	for text, want := range accepted {
		if want == "" {
			want = text
		}
		if got, err := Parse(text); err != nil || got.String() != want {
			t.Errorf("Parse(%q) = %q, %v; want %q", text, got, err, want)
		}
	}
	for text, want := range refused {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%.100q) failed with %v, want %q", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seeds := range []map[string]string{accepted, refused} {
		for text := range seeds {
			if len(text) < 1000 {
				f.Add(text)
			}
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		selector, err := Parse(text)
		if err != nil {
			if len(err.Error()) > 1000 {
				t.Fatalf("the error has %d bytes", len(err.Error()))
			}
			return
		}
		canonical := selector.String()
		if strings.ContainsFunc(canonical, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Fatalf("%q is not fit for a header", canonical)
		}
		if again, err := Parse(canonical); len(canonical) <= MaxBytes && (err != nil || !reflect.DeepEqual(again, selector)) {
			t.Fatalf("%q parses as %v, %v; want %v", canonical, again, err, selector)
		}
		for _, r := range selector.Ranges {
			if r.First > r.Last {
				t.Fatalf("empty range %v", r)
			}
		}
	})
}

func BenchmarkParse(b *testing.B) {
	for name, text := range map[string]string{
		"one-range":   half,
		"most-ranges": strings.Repeat(half+" || ", MaxRanges-1) + half,
		"parentheses": strings.Repeat("(", 16000) + half + strings.Repeat(")", 16000),
		"long-path":   "shardRange(object" + strings.Repeat(".a", 16000) + bounds + ")",
		"list-98kB":   "[" + strings.Repeat("1,", 49000) + "]." + half,
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, _ = Parse(text)
			}
		})
	}
}
