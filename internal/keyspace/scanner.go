package keyspace

import (
	"fmt"
	"strconv"
	"strings"
)

// scanner reads the tokens of a selector, which are spelled as in CEL.
//
// The first error sticks: after it nothing is accepted, so callers check once.
type scanner struct {
	text string
	pos  int
	err  error
}

func (s *scanner) failf(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf(format, args...)
	}
}

// expected reports that the next token is not the wanted one.
func (s *scanner) expected(want string) {
	if rest := s.rest(); rest == "" {
		s.failf("expected %s, but the text ends", want)
	} else {
		s.failf("expected %s at offset %d, found %s", want, s.pos, excerpt(rest))
	}
}

// excerpt quotes the start of a user's text for an error message.
func excerpt(text string) string {
	const limit = 64
	if len(text) > limit {
		return strconv.Quote(text[:limit]) + "..."
	}
	return strconv.Quote(text)
}

// rest skips white space and comments, and returns the text that follows.
func (s *scanner) rest() string {
	for s.err == nil && s.pos < len(s.text) {
		switch c := s.text[s.pos]; {
		case c == ' ' || c >= '\t' && c <= '\r':
			s.pos++
		case c == '/' && strings.HasPrefix(s.text[s.pos:], "//"):
			comment, _, _ := strings.Cut(s.text[s.pos:], "\n")
			s.pos += len(comment)
		default:
			return s.text[s.pos:]
		}
	}
	return ""
}

func (s *scanner) accept(token string) bool {
	found := strings.HasPrefix(s.rest(), token)
	if found {
		s.pos += len(token)
	}
	return found
}

func (s *scanner) expect(token string) {
	if !s.accept(token) {
		s.expected(strconv.Quote(token))
	}
}

// open consumes opening parentheses and returns their number.
func (s *scanner) open() (n int) {
	for s.accept("(") {
		n++
	}
	return n
}

// closeSome consumes up to n closing parentheses and returns how many are still open.
func (s *scanner) closeSome(n int) int {
	for n > 0 && s.accept(")") {
		n--
	}
	return n
}

func (s *scanner) closeAll(n int) {
	if s.closeSome(n) > 0 {
		s.expected(`")"`)
	}
}

// word reads a name. Beyond CEL it allows '-' and '$', which a CRD's field names may hold.
func (s *scanner) word(what string) string {
	rest, n := s.rest(), 0
	for ; n < len(rest); n++ {
		c := rest[n]
		letter, digit := c|0x20 >= 'a' && c|0x20 <= 'z', c >= '0' && c <= '9'
		if !letter && !digit && c != '_' && c != '-' && c != '$' {
			break
		}
	}
	if n == 0 {
		s.expected(what)
	}
	s.pos += n
	return rest[:n]
}

// quoted reads a string literal, which may stand in parentheses.
func (s *scanner) quoted(what string) string {
	depth := s.open()
	defer s.closeAll(depth)
	rest := s.rest()
	raw := strings.HasPrefix(rest, "r") || strings.HasPrefix(rest, "R")
	if raw {
		rest = rest[1:]
	}
	for _, quote := range []string{`'''`, `"""`, `'`, `"`} {
		body, ok := strings.CutPrefix(rest, quote)
		if !ok {
			continue
		}
		value, after, closed := strings.Cut(body, quote)
		if !closed {
			s.failf("the quote at offset %d is not closed", s.pos)
			return ""
		}
		s.pos = len(s.text) - len(after)
		if raw || !strings.Contains(value, `\`) {
			return value
		}
		unescaped, err := strconv.Unquote(`"` + strings.ReplaceAll(value, `\X`, `\x`) + `"`)
		if err != nil {
			s.failf("%s has an invalid escape", excerpt(value))
		}
		return unescaped
	}
	s.expected(what)
	return ""
}
