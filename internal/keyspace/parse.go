package keyspace

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Parse reads a selector:
//
//	selector = range { "||" range }
//	range    = "shardRange(" key "," start "," end [ "," hash ] ")"
//
// It reads the text once and does not recurse, so no input is expensive.
func Parse(text string) (Selector, error) {
	if len(text) > MaxBytes {
		return Selector{}, fmt.Errorf("the selector has %d bytes and the limit is %d; use fewer ranges", len(text), MaxBytes)
	}
	p := parser{scanner{text: strings.TrimSpace(text)}}
	if p.rest() == "" {
		return Selector{}, errors.New("the selector is blank; leave it out to select everything")
	}
	var selector Selector
	depth := 0 // "||" is the only operator, so parentheses need only balance.
	for more := true; more; more = p.accept("||") {
		depth += p.open()
		keyAndHash, r := p.shardRange()
		switch {
		case len(selector.Ranges) == 0:
			selector.KeyAndHash = keyAndHash
			p.validate(keyAndHash.Key)
		case keyAndHash.Key != selector.Key:
			p.failf("all ranges must use one key, but these use %s and %s",
				excerpt(selector.Key.String()), excerpt(keyAndHash.Key.String()))
		case keyAndHash.Hash != selector.Hash:
			p.failf("all ranges must use one hash, but these use '%s' and '%s'", selector.Hash, keyAndHash.Hash)
		case len(selector.Ranges) == MaxRanges:
			p.failf("the selector has more than %d ranges; merge them or make several requests", MaxRanges)
		}
		selector.Ranges = append(selector.Ranges, r)
		depth = p.closeSome(depth)
	}
	p.closeAll(depth)
	if p.rest() != "" {
		p.expected(`"||" or the end of the selector`)
	}
	if p.err != nil {
		return Selector{}, p.err
	}
	return selector, nil
}

// ParseKey reads a key as a selector spells it.
func ParseKey(text string) (Key, error) {
	p := parser{scanner{text: text}}
	key := p.key()
	p.validate(key)
	if p.rest() != "" {
		p.expected("the end of the key")
	}
	return key, p.err
}

// ParseHash reads the name of a hash.
func ParseHash(name string) (Hash, error) {
	for _, hash := range Hashes() {
		if name == hash.String() {
			return hash, nil
		}
	}
	return 0, fmt.Errorf("unknown hash %s; use 'fnv1a' or 'xxh64'", excerpt(name))
}

type parser struct{ scanner }

func (p *parser) shardRange() (keyAndHash KeyAndHash, r Range) {
	if !p.accept("shardRange") {
		p.expected("shardRange(key, start, end)")
	}
	p.expect("(")
	keyAndHash.Key = p.key()
	p.expect(",")
	start, startIsEnd := p.bound()
	p.expect(",")
	end, endIsEnd := p.bound()
	if p.accept(",") {
		var err error
		keyAndHash.Hash, err = ParseHash(p.quoted("a quoted hash such as 'xxh64'"))
		if err != nil {
			p.failf("%w", err)
		}
	}
	p.expect(")")
	switch {
	case startIsEnd:
		p.failf("the start of a range must be less than its end, but '%s' is the end of the hash space", endOfSpace)
	case endIsEnd:
		return keyAndHash, Range{First: start, Last: math.MaxUint64}
	case start >= end:
		p.failf("the start of a range must be less than its end, but '0x%016x' is not less than '0x%016x'", start, end)
	}
	return keyAndHash, Range{First: start, Last: end - 1}
}

func (p *parser) bound() (point uint64, isEndOfLine bool) {
	text := p.quoted("a quoted bound such as '0x8000000000000000'")
	if text == endOfSpace || text == "0x0" {
		return 0, text == endOfSpace
	}
	digits, ok := strings.CutPrefix(text, "0x")
	point, err := strconv.ParseUint(digits, 16, 64)
	switch {
	case !ok || err != nil || len(digits) > 16:
		p.failf("the bound %s must be 0x and 16 hex digits, or '%s'", excerpt(text), endOfSpace)
	case len(digits) < 16:
		zeros := strings.Repeat("0", 16-len(digits))
		p.failf("the bound '%s' is ambiguous; write 16 hex digits, as in '0x%s%s' or '0x%s%s'",
			text, zeros, digits, digits, zeros)
	}
	return point, false
}

func (p *parser) key() Key {
	depth := p.open()
	var path strings.Builder
	for more := true; more; more = p.accept(".") {
		if path.Len() > 0 {
			path.WriteByte('.')
		}
		path.WriteString(p.word("a key such as object.metadata.uid"))
		if path.String() == "namespacedName" && p.accept("(") {
			path.WriteString("(" + p.word("object or owner") + ")")
			p.expect(")")
		}
		depth = p.closeSome(depth)
	}
	text := path.String()
	if text == labelsPath && p.accept("[") {
		key := Key{Kind: Label, Arg: p.quoted("a quoted label key")}
		p.expect("]")
		p.closeAll(depth)
		return key
	}
	p.closeAll(depth)
	for kind, fixed := range fixedKeys {
		if text == fixed {
			return Key{Kind: KeyKind(kind)}
		}
	}
	field, ok := strings.CutPrefix(text, "object.")
	if first, _, _ := strings.Cut(field, "."); !ok || first == "metadata" {
		p.failf("unknown key %s; use one of %s, %s['key'], or a field that discovery lists for the resource",
			excerpt(text), strings.Join(fixedKeys[:], ", "), labelsPath)
	}
	return Key{Kind: Field, Arg: field}
}

// validate keeps text that is no label key out of the canonical form, which is sent in a header.
func (p *parser) validate(key Key) {
	const longestLabelKey = 253 + 1 + 63
	if key.Kind != Label {
		return
	}
	if len(key.Arg) > longestLabelKey {
		p.failf("%s is too long for a label key", excerpt(key.Arg))
	} else if problems := validation.IsQualifiedName(key.Arg); len(problems) > 0 {
		p.failf("%s is not a label key: %s", excerpt(key.Arg), problems[0])
	}
}
