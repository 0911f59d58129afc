package mailbox

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"io"
	"math"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// Label is on the Leases that carry letters or a notice, with the group's name. They do not have leases.GroupLabel,
	// so no replica mistakes one for a member's. The annotation of the same name holds the letters.
	Label = "kubeshard.io/requests"
	// causesAnnotation holds the Causes of a Lease's letters, and noticeAnnotation the text of a notice.
	causesAnnotation, noticeAnnotation = "kubeshard.io/revisions", "kubeshard.io/notice"
	// gzipAnnotation holds the letters in place of Label, compressed and in base64, if they take more than gzipFrom bytes.
	// Every replica receives every such Lease, again after each has taken its own letters out.
	gzipAnnotation, gzipFrom = "kubeshard.io/requests-gzip", 2 << 10
	// maxLetterBytes is how much of the 256 KiB of a Lease's annotations its letters may take.
	maxLetterBytes = 128 << 10
	// maxAfterMillis is the longest delay that a time.Duration holds.
	maxAfterMillis = int64(math.MaxInt64 / time.Millisecond)
)

// A Letter is a work-queue request on its way to whichever replica owns its point.
type Letter struct {
	// Queue is the name of a guarded queue. The part before any slash is its duty.
	Queue string `json:"queue"`
	// Siblings names the sender's other queues with that duty, with spaces between them.
	Siblings  string `json:"siblings,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Point     uint64 `json:"point,string"`
	// Unlocated is set if the object's point is unknown, and Point is only the hash of its name.
	Unlocated bool `json:"unlocated,omitempty"`
	Priority  int  `json:"priority,omitempty"`
	// Backoff leaves the delay to the receiver's rate limiter.
	Backoff bool `json:"backoff,omitempty"`
	// Gained is set if a gain of ranges has made the request. Serving it is not load.
	Gained bool `json:"gained,omitempty"`
	// Due is by this process's clock, and zero for a request with no delay.
	Due time.Time `json:"-"`
}

// Duty returns the work that the letter's queue stands for, which stays the same when a controller is renamed.
func (l Letter) Duty() string {
	duty, _, _ := strings.Cut(l.Queue, "/")
	return duty
}

// Causes holds, by resource, the revision of the latest event that the sender's handlers had seen. The receiver's cache
// must reach those before the requests are served, or a reconcile might not see the change that it is for.
type Causes map[string]uint64

// storedLetter has the delay that was left when its Lease was made, since clocks are not compared between machines. The
// receiver counts it from when it first saw that Lease, so a request can come late but not early.
type storedLetter struct {
	Letter
	AfterMillis int64 `json:"after,omitempty"`
}

func encode(l Letter, now time.Time) json.RawMessage {
	stored := storedLetter{Letter: l}
	if l.Due.After(now) {
		stored.AfterMillis = l.Due.Sub(now).Milliseconds() + 1
	}
	text, _ := json.Marshal(stored) // Strings and numbers always encode.
	return text
}

// decode returns a Lease's letters by their stored text, which a rewrite of the Lease keeps as it is.
func decode(lease *coordinationv1.Lease, seenAt time.Time) (map[string]Letter, Causes, error) {
	var texts []json.RawMessage
	list, err := listOf(lease)
	if err == nil {
		err = json.Unmarshal(list, &texts)
	}
	if err != nil {
		return nil, nil, err
	}
	letters := make(map[string]Letter, len(texts))
	for _, text := range texts {
		var stored storedLetter
		if err := json.Unmarshal(text, &stored); err != nil {
			return nil, nil, err
		}
		if stored.AfterMillis > 0 {
			stored.Due = seenAt.Add(time.Duration(min(stored.AfterMillis, maxAfterMillis)) * time.Millisecond)
		}
		letters[string(text)] = stored.Letter
	}
	var causes Causes
	if text, present := lease.Annotations[causesAnnotation]; present {
		if err := json.Unmarshal([]byte(text), &causes); err != nil {
			return nil, nil, err
		}
	}
	return letters, causes, nil
}

// listOf returns the JSON of a Lease's letters. What is longer than any sender makes it is cut off, and so cannot be
// decoded.
func listOf(lease *coordinationv1.Lease) ([]byte, error) {
	compressed, isCompressed := lease.Annotations[gzipAnnotation]
	if !isCompressed {
		return []byte(lease.Annotations[Label]), nil
	}
	reader, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(compressed)))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(reader, maxLetterBytes+int64(len("[]"))))
}

func setLetters(lease *coordinationv1.Lease, texts []string, mayCompress bool) {
	name, list := Label, "["+strings.Join(texts, ",")+"]"
	if mayCompress && len(list) > gzipFrom {
		var compressed bytes.Buffer
		writer := gzip.NewWriter(&compressed)
		_, _ = writer.Write([]byte(list)) // Writing to memory never fails.
		_ = writer.Close()
		name, list = gzipAnnotation, base64.StdEncoding.EncodeToString(compressed.Bytes())
	}
	delete(lease.Annotations, Label)
	delete(lease.Annotations, gzipAnnotation)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, name, list)
}

func setCauses(lease *coordinationv1.Lease, causes Causes) {
	if len(causes) > 0 {
		text, _ := json.Marshal(causes) // Strings and numbers always encode.
		metav1.SetMetaDataAnnotation(&lease.ObjectMeta, causesAnnotation, string(text))
	}
}
